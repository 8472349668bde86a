// The FFI calls that backends/_kernel.py makes: each picks a loop for every leaf, and runs them.
#pragma once

#include <string_view>
#include <vector>

#include "loops.h"
#include "parallel.h"

namespace fnopt {

inline bool IsComplex(const ffi::AnyBuffer& buffer) {
  return buffer.element_type() == ffi::C64 || buffer.element_type() == ffi::C128;
}

inline size_t RealSize(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() * (IsComplex(buffer) ? 2 : 1);
}

// Calls `visit` with a value of the buffer's real type. Returns null for any other buffer.
template <class Visit>
auto WithType(const ffi::AnyBuffer& buffer, Visit visit) -> decltype(visit(float{})) {
  switch (buffer.element_type()) {
    case ffi::BF16: return visit(BFloat16{});
    case ffi::F16: return visit(Float16{});
    case ffi::F32: case ffi::C64: return visit(float{});
    case ffi::F64: case ffi::C128: return visit(double{});
    default: return nullptr;
  }
}

inline double ReadScalar(const ffi::AnyBuffer& buffer, size_t i) {
  return buffer.element_type() == ffi::F64 ? buffer.typed_data<double>()[i]
                                           : buffer.typed_data<float>()[i];
}

using StepLoop = void (*)(const Leaf&, size_t, size_t);

// Instantiates only the combinations that _kernel.py sends.
template <class Isa, class Rule, class P, class G, class M>
StepLoop PickStepLoop(bool stochastic, bool moves_param) {
  using T = decltype(Widen(P{}));
  constexpr bool kWide = std::is_same_v<M, T>;
  constexpr bool kNarrow = std::is_same_v<M, BFloat16> && std::is_same_v<T, float>;
  constexpr bool kReadable = std::is_same_v<G, P> || std::is_same_v<G, T>;
  if constexpr (std::is_same_v<M, Code>) {
    if constexpr (kReadable && std::is_same_v<T, float> && kHasCodes<Rule>) {
      if (stochastic && moves_param) {
        return Isa::template Run<Step<Rule, P, G, M, true, true>, const Leaf&>;
      }
    }
  } else if constexpr (kReadable && (kWide || (kNarrow && Rule::kMoments > 0))) {
    if (!moves_param) {
      if constexpr (kWide && Rule::kMoments > 0) {
        return Isa::template Run<Step<Rule, P, G, M, false, false>, const Leaf&>;
      }
      return nullptr;
    }
    if constexpr (kNarrow || sizeof(P) == 2) {
      if (stochastic) return Isa::template Run<Step<Rule, P, G, M, true, true>, const Leaf&>;
    }
    return Isa::template Run<Step<Rule, P, G, M, false, true>, const Leaf&>;
  }
  return nullptr;
}

// Null unless the kernel has this rule, with as many moments and coefficients, in these types.
template <class Isa, class P, class G, class M>
StepLoop FindStepLoop(std::string_view name, size_t moments, size_t coefficients, bool stochastic,
                      bool moves_param) {
  StepLoop loop = nullptr;
  ForEachRule([&](std::string_view own_name, auto rule) {
    using Rule = decltype(rule);
    if (name == own_name && moments == Rule::kMoments &&
        coefficients * sizeof(double) == sizeof(typename Rule::Coefficients)) {
      loop = PickStepLoop<Isa, Rule, P, G, M>(stochastic, moves_param);
    }
  });
  return loop;
}

struct StepJob {
  std::vector<std::pair<StepLoop, Leaf>> leaves;

  void Run(size_t, const Block& block) const {
    const auto& [loop, leaf] = leaves[block.leaf];
    loop(leaf, block.begin, block.end);
  }
  void Finish() const {}
};

// `buffers` holds n gradients, n parameters, and then n buffers for each moment in turn.
// The results alias the operands, which are therefore written in place.
// A gradient has its parameter's type or the widened one, and a moment that, BFloat16 or Code.
// Leaf i has the noise key and the row of the table at `rows[i]`. A row holds the gradient's
// factor, the rule's coefficients, and whether the leaf is active.
template <class Isa>
ffi::Future StepCall(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::Buffer<ffi::U32> keys,
                     ffi::RemainingArgs buffers, ffi::RemainingRets,
                     ffi::Span<const int32_t> rows, std::string_view rule, int32_t moments,
                     bool stochastic, bool moves_param) {
  const auto buffer = [&](size_t i) { return buffers.get<ffi::AnyBuffer>(i).value(); };
  const size_t n = rows.size(), columns = table.dimensions().back();
  const auto moment = [&](size_t k, size_t i) { return buffer((2 + k) * n + i); };

  StepJob job;
  std::vector<Block> blocks;
  for (size_t i = 0; i < n; ++i) {
    const ffi::AnyBuffer grad = buffer(i), param = buffer(n + i);
    const StepLoop loop = WithType(param, [&](auto p) {
      using P = decltype(p);
      using T = decltype(Widen(p));
      const auto find = [&](auto g, auto m) {
        return FindStepLoop<Isa, P, decltype(g), decltype(m)>(rule, moments, columns - 2,
                                                              stochastic, moves_param);
      };
      const auto with_grad = [&](auto g) {
        switch (moments > 0 ? moment(0, i).element_type() : ffi::DataType::INVALID) {
          case ffi::S8: return find(g, Code{});
          case ffi::BF16: return find(g, BFloat16{});
          default: return find(g, T{});
        }
      };
      return grad.element_type() == param.element_type() ? with_grad(p) : with_grad(T{});
    });
    if (!loop) return Failure(ffi::Error::InvalidArgument("fnopt has no loop for this step"));

    const auto scalar = [&](size_t k) { return ReadScalar(table, rows[i] * columns + k); };
    Leaf leaf{param.untyped_data(), grad.untyped_data(), {}, scalar(0), {},
              keys.typed_data()[rows[i]]};
    for (size_t k = 0; k < columns - 2; ++k) leaf.coefficients[k] = scalar(k + 1);
    for (int32_t k = 0; k < moments; ++k) leaf.moments[k] = moment(k, i).untyped_data();
    job.leaves.emplace_back(loop, leaf);
    if (scalar(columns - 1) != 0) AppendBlocks(blocks, i, RealSize(param));
  }
  return RunInParallel(pool, std::move(blocks), std::move(job));
}

using SumLoop = double (*)(const void*, double, size_t, size_t);

struct SquaresJob {
  std::vector<std::pair<SumLoop, const void*>> grads;
  double factor;
  std::vector<std::pair<size_t, double>> partial_sums;  // By block: its leaf, and its sum.
  void* result;
  bool result_is_double;

  void Run(size_t i, const Block& block) {
    const auto& [loop, grad] = grads[block.leaf];
    partial_sums[i] = {block.leaf, loop(grad, factor, block.begin, block.end)};
  }
  void Finish() const {
    std::vector<double> sums(grads.size());
    for (const auto& [leaf, sum] : partial_sums) sums[leaf] += sum;
    if (result_is_double) {
      std::copy(sums.begin(), sums.end(), static_cast<double*>(result));
    } else {
      std::copy(sums.begin(), sums.end(), static_cast<float*>(result));
    }
  }
};

// result[i] is the sum of |factor * grads[i]|^2.
template <class Isa>
ffi::Future SquaresCall(ffi::ThreadPool pool, ffi::AnyBuffer factor, ffi::RemainingArgs grads,
                        ffi::Result<ffi::AnyBuffer> result) {
  SquaresJob job{
      {}, ReadScalar(factor, 0), {}, result->untyped_data(), result->element_type() == ffi::F64};
  std::vector<Block> blocks;
  for (size_t i = 0; i < grads.size(); ++i) {
    const ffi::AnyBuffer grad = grads.get<ffi::AnyBuffer>(i).value();
    const SumLoop loop = WithType(
        grad, [](auto g) -> SumLoop { return Isa::template Run<SumOfSquares<decltype(g)>>; });
    if (!loop) return Failure(ffi::Error::InvalidArgument("fnopt has no loop for this dtype"));
    job.grads.emplace_back(loop, grad.untyped_data());
    AppendBlocks(blocks, i, RealSize(grad));
  }
  job.partial_sums.resize(blocks.size());
  return RunInParallel(pool, std::move(blocks), std::move(job));
}

}  // namespace fnopt
