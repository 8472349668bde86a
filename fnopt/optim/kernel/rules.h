// The arithmetic of each rule in fnopt/optim/rules, for one number.
//
// A rule has `kMoments`, the `Coefficients` of its Python module field for field, and `Apply`,
// which updates the moments and returns the new parameter.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>

#include "formats.h"

namespace fnopt {

constexpr size_t kMostMoments = 3;

// Unlike std::max, it passes on a NaN from either side.
template <class T>
FNOPT_INLINE T Maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

// Clamps infinities, so that weight decay does not turn them into NaN.
template <class T>
FNOPT_INLINE T Finite(T p) {
  return std::clamp(p, -std::numeric_limits<T>::max(), std::numeric_limits<T>::max());
}

// Raises a second moment to the smallest normal number. Compared as bits, a NaN passes.
template <class T>
FNOPT_INLINE T AtLeastNormal(T v) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return BitCast<T>(Max(BitCast<Bits>(v), BitCast<Bits>(std::numeric_limits<T>::min())));
}

struct AdamCoefficients {
  double has_momentum, one_minus_beta1, beta2, one_minus_beta2, eps;
  double weight_decay, shrinkage, step_size, rsqrt_correction2;
};

template <class T>
FNOPT_INLINE T FirstMoment(const AdamCoefficients& c, T m, T g) {
  m *= T(c.has_momentum);
  return m + T(c.one_minus_beta1) * (g - m);
}

template <bool kAMSGrad>
struct AdamW {
  static constexpr size_t kMoments = kAMSGrad ? 3 : 2;
  using Coefficients = AdamCoefficients;

  template <class T>
  static FNOPT_INLINE T Apply(const Coefficients& c, T p, T g, T (&moments)[kMostMoments]) {
    auto& [m, v, peak] = moments;
    m = FirstMoment(c, m, g);
    v = T(c.beta2) * v + T(c.one_minus_beta2) * g * g;
    peak = kAMSGrad ? Maximum(peak, v) : v;
    const T denominator = std::sqrt(AtLeastNormal(peak)) * T(c.rsqrt_correction2) + T(c.eps);
    return p * T(1 - c.shrinkage) - T(c.step_size) * m / denominator;
  }
};

// Its `shrinkage` is 0.
template <bool kAMSGrad>
struct Adam : AdamW<kAMSGrad> {
  template <class T>
  static FNOPT_INLINE T Apply(const AdamCoefficients& c, T p, T g, T (&moments)[kMostMoments]) {
    return AdamW<kAMSGrad>::Apply(c, p, g + T(c.weight_decay) * Finite(p), moments);
  }
};

// Whether a rule's moments can be stored as two `Code`s.
template <class Rule>
constexpr bool kHasCodes = std::is_base_of_v<AdamW<false>, Rule>;

struct Adamax {
  static constexpr size_t kMoments = 2;
  using Coefficients = AdamCoefficients;

  template <class T>
  static FNOPT_INLINE T Apply(const Coefficients& c, T p, T g, T (&moments)[kMostMoments]) {
    T &m = moments[0], &u = moments[1];
    g += T(c.weight_decay) * Finite(p);
    m = FirstMoment(c, m, g);
    u = Maximum(T(c.beta2) * u, std::abs(g) + T(c.eps));
    return p - T(c.step_size) * m / u;
  }
};

template <bool kMomentum>
struct SGD {
  static constexpr size_t kMoments = kMomentum;
  struct Coefficients {
    double lr, weight_decay, kept, added, from_grad, from_buffer;
  };

  template <class T>
  static FNOPT_INLINE T Apply(const Coefficients& c, T p, T g, T (&moments)[kMostMoments]) {
    g += T(c.weight_decay) * Finite(p);
    if constexpr (kMomentum) {
      moments[0] = T(c.kept) * moments[0] + T(c.added) * g;
      g = T(c.from_grad) * g + T(c.from_buffer) * moments[0];
    }
    return p - T(c.lr) * g;
  }
};

// Calls `visit` with each rule's name in Python, once for each number of moments that it can have.
template <class Visit>
void ForEachRule(Visit visit) {
  visit("adamw", AdamW<false>{});
  visit("adamw", AdamW<true>{});
  visit("adam", Adam<false>{});
  visit("adam", Adam<true>{});
  visit("adamax", Adamax{});
  visit("sgd", SGD<false>{});
  visit("sgd", SGD<true>{});
}

}  // namespace fnopt
