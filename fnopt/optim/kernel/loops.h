// The arithmetic: the rules of _adamw.py and _adamax.py, and the sum behind a gradient norm.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>

#include "formats.h"

namespace fnopt {

enum class Rule { kAdamW, kAMSGrad, kAdamax };

// One row of the table that _coefficients.py builds, field for field.
template <class T>
struct Coefficients {
  T grad_factor, has_momentum, one_minus_beta1, beta2, one_minus_beta2, eps;
  T weight_decay, shrinkage, step_size, rsqrt_correction2, active;
};

// One parameter's buffers. A complex number counts as two elements.
struct Leaf {
  void* param;
  const void* grad;
  void* moments[3];
  Coefficients<double> coefficients;
  uint32_t noise_key;
};

// Unlike std::max, it passes on a NaN from either side.
template <class T>
FNOPT_INLINE T Maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

// P, G and M are the types in which the parameter, gradient and moments are stored.
template <Rule kRule, class P, class G, class M, bool kStochastic, bool kMovesParam>
struct Step {
  using T = decltype(Widen(P{}));

  static FNOPT_INLINE void Run(const Leaf& leaf, size_t begin, size_t end) {
    if constexpr (std::is_same_v<G, BFloat16> && std::is_same_v<M, BFloat16>) {
      const bool odd = (end - begin) % 2;
      RunBy<2>(leaf, begin, end - odd);
      if (odd) RunBy<1>(leaf, end - 1, end);
    } else {
      RunBy<1>(leaf, begin, end);
    }
  }

  template <size_t kCount>
  static FNOPT_INLINE void RunBy(const Leaf& leaf, size_t begin, size_t end) {
    Loop<kCount>(static_cast<P*>(leaf.param), static_cast<const G*>(leaf.grad),
                 static_cast<M*>(leaf.moments[0]), static_cast<M*>(leaf.moments[1]),
                 static_cast<M*>(leaf.moments[2]), leaf.coefficients, leaf.noise_key, begin, end);
  }

  // Takes kCount elements at a time. `c` is a copy, so that no store can alias it.
  template <size_t kCount>
  static FNOPT_INLINE void Loop(P* __restrict param, const G* __restrict grad,
                                M* __restrict first, M* __restrict second, M* __restrict peak,
                                const Coefficients<double> c, uint32_t key, size_t begin,
                                size_t end) {
    uint32_t position = key + static_cast<uint32_t>(begin);
    for (size_t i = begin; i < end; i += kCount, position += kCount) {
      auto p = Load<kCount>(param + i);
      const auto g = Load<kCount>(grad + i);
      auto m = Load<kCount>(first + i), v = Load<kCount>(second + i), top = v;
      if constexpr (kRule == Rule::kAMSGrad) top = Load<kCount>(peak + i);

      Update(p[0], g[0], m[0], v[0], top[0], c, Mix(position));
      if constexpr (kCount == 2) Update(p[1], g[1], m[1], v[1], top[1], c, Mix(position + 1));

      Store(m, first + i);
      Store(v, second + i);
      if constexpr (kRule == Rule::kAMSGrad) Store(top, peak + i);
      if constexpr (kMovesParam) Store(p, param + i);
    }
  }

  static FNOPT_INLINE void Update(P& param, G grad, M& first, M& second, M& peak,
                                  const Coefficients<double>& c, uint32_t noise) {
    const T grad_factor = c.grad_factor, beta2 = c.beta2, one_minus_beta2 = c.one_minus_beta2;
    const T eps = c.eps, weight_decay = c.weight_decay, decay_factor = 1 - c.shrinkage;
    const T step_size = c.step_size, rsqrt_correction2 = c.rsqrt_correction2;
    const T has_momentum = c.has_momentum, one_minus_beta1 = c.one_minus_beta1;
    constexpr T kLargest = std::numeric_limits<T>::max();
    const uint32_t low = noise & 0xffff, high = noise >> 16;

    T p = Widen(param), m = Widen(first), v = Widen(second), denominator;
    T g = Widen(grad) * grad_factor;
    if constexpr (kRule == Rule::kAdamax) {
      g += weight_decay * std::clamp(p, -kLargest, kLargest);
      v = denominator = Maximum(beta2 * v, std::abs(g) + eps);
    } else {
      p *= decay_factor;
      T scale = v = beta2 * v + one_minus_beta2 * g * g;
      if constexpr (kRule == Rule::kAMSGrad) {
        scale = Maximum<T>(Widen(peak), v);
        peak = Narrow<M, kStochastic>(scale, low);
      }
      denominator = std::sqrt(scale) * rsqrt_correction2 + eps;
    }
    m *= has_momentum;
    m += one_minus_beta1 * (g - m);

    first = Narrow<M, kStochastic>(m, low);
    second = Narrow<M, kStochastic>(v, low);
    param = Narrow<P, kStochastic>(p - step_size * m / denominator, high);
  }
};

template <class G>
struct SumOfSquares {
  using T = decltype(Widen(G{}));

  static FNOPT_INLINE double Run(const void* data, double factor, size_t begin, size_t end) {
    // A compiler may not reorder a sum, so the lanes of the vectors are spelled out.
    constexpr size_t kLanes = 32;
    const auto square = [grad = static_cast<const G*>(data), factor = T(factor)](size_t i) {
      const T g = Widen(grad[i]) * factor;
      return g * g;
    };
    T lanes[kLanes] = {};
    for (; begin + kLanes <= end; begin += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += square(begin + lane);
    }
    double sum = 0;
    for (; begin < end; ++begin) sum += square(begin);
    for (T lane : lanes) sum += lane;
    return sum;
  }
};

// The instruction sets. `Run<Loop>` is that loop, compiled for one of them.
struct Portable {
  static constexpr const char* kName = "portable";
  template <class Loop, class... Args>
  static auto Run(Args... args) {
    return Loop::Run(args...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr const char* kName = "avx2";
  template <class Loop, class... Args>
  __attribute__((target("avx2"))) static auto Run(Args... args) {
    return Loop::Run(args...);
  }
};

struct Avx512 {
  static constexpr const char* kName = "avx512";
  template <class Loop, class... Args>
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) static auto Run(Args... args) {
    return Loop::Run(args...);
  }
};
#endif

// Calls `visit` with each instruction set that this CPU runs, fastest first.
template <class Visit>
void ForEachSupported(Visit visit) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    visit(Avx512{});
  }
  if (__builtin_cpu_supports("avx2")) visit(Avx2{});
#endif
  visit(Portable{});
}

}  // namespace fnopt
