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

PyObject* Capsule(XLA_FFI_Handler* handler) {
  return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
}

PyObject* Handlers(PyObject*, PyObject*) {
  PyObject* handlers = PyDict_New();
  ForEachSupported([&](auto isa) {
    using Isa = decltype(isa);
    if (!handlers) return;
    PyObject* calls = Py_BuildValue("{sNsN}", "step", Capsule(StepHandler<Isa>), "squares",
                                    Capsule(SquaresHandler<Isa>));
    if (!calls || PyDict_SetItemString(handlers, Isa::kName, calls) < 0) Py_CLEAR(handlers);
    Py_XDECREF(calls);
  });
  return handlers;
}

PyObject* Rules(PyObject*, PyObject*) {
  PyObject* names = PySet_New(nullptr);
  ForEachRule([&](const char* name, auto) {
    if (!names) return;
    PyObject* text = PyUnicode_FromString(name);
    if (!text || PySet_Add(names, text) < 0) Py_CLEAR(names);
    Py_XDECREF(text);
  });
  return names;
}

PyMethodDef methods[] = {
    {"handlers", Handlers, METH_NOARGS,
     "The handlers by instruction set: those that this CPU runs, fastest first."},
    {"rules", Rules, METH_NOARGS, "The names of the rules that the kernel has loops for."},
    {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace fnopt

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&fnopt::module); }
