// The Python module fnopt.optim._native, which hands the FFI calls to JAX.
#include <Python.h>

#include "handlers.h"

namespace fnopt {
namespace {

template <class Isa>
XLA_FFI_Error* StepHandler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<ffi::AnyBuffer>()
                                   .Arg<ffi::Buffer<ffi::U32>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<ffi::Span<const int32_t>>("rows")
                                   .Attr<std::string_view>("rule")
                                   .Attr<int32_t>("moments")
                                   .Attr<bool>("stochastic")
                                   .Attr<bool>("moves_param")
                                   .To(StepCall<Isa>)
                                   .release();
  return handler->Call(frame);
}

template <class Isa>
XLA_FFI_Error* SquaresHandler(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<ffi::AnyBuffer>()
                                   .RemainingArgs()
                                   .Ret<ffi::AnyBuffer>()
                                   .To(SquaresCall<Isa>)
                                   .release();
  return handler->Call(frame);
}

template <class Isa>
PyObject* Capsules() {
  const auto capsule = [](XLA_FFI_Handler* handler) {
    return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
  };
  return Py_BuildValue("{sNsN}", "step", capsule(StepHandler<Isa>), "squares",
                       capsule(SquaresHandler<Isa>));
}

PyObject* Handlers(PyObject*, PyObject*) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return Py_BuildValue("{sNsN}", "avx2", Capsules<Avx2>(), "portable", Capsules<Portable>());
  }
#endif
  return Py_BuildValue("{sN}", "portable", Capsules<Portable>());
}

PyMethodDef methods[] = {
    {"handlers", Handlers, METH_NOARGS,
     "The handlers by instruction set: those that this CPU runs, fastest first."},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace fnopt

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&fnopt::module); }
