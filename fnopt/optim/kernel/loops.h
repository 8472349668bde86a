// The loops over a buffer: a rule's step, and the sum behind a gradient norm.
#pragma once

#include <cstddef>

#include "eight_bit.h"
#include "formats.h"
#include "rules.h"

namespace fnopt {

// One parameter's buffers and scalars. A complex number counts as two elements.
struct Leaf {
  void* param;
  const void* grad;
  void* moments[kMostMoments];
  double grad_factor;
  double coefficients[12];  // The rule's own come first.
  uint32_t noise_key;
};

// Calls `visit` with each of 0 to kCount - 1. It is unrolled, so the loop around it vectorizes.
template <size_t kCount, class Visit>
FNOPT_INLINE void Each(Visit visit) {
  visit(0);
  if constexpr (kCount == 2) visit(1);
}

// P, G and M are the types in which the parameter, gradient and moments are stored.
template <class Rule, class P, class G, class M, bool kStochastic, bool kMovesParam>
struct Step {
  using T = decltype(Widen(P{}));
  using Coefficients = typename Rule::Coefficients;
  static_assert(sizeof(Coefficients) <= sizeof(Leaf::coefficients));
  static constexpr size_t kMoments = Rule::kMoments;
  static constexpr bool kAllBFloat16 = std::is_same_v<G, BFloat16> && sizeof(M) < 4;
  // Stochastic rounding takes several short loops over this many elements, which stay in cache.
  static constexpr size_t kTile = 512;

  static FNOPT_INLINE void Run(const Leaf& leaf, size_t begin, size_t end) {
    Coefficients c;  // A copy, so that no store can alias it.
    std::memcpy(&c, leaf.coefficients, sizeof c);
    constexpr size_t kCount = kAllBFloat16 ? 2 : 1;
    const size_t even_end = end - (end - begin) % kCount;
    const size_t most = kStochastic ? kTile : end - begin;
    for (size_t at = begin; at < even_end; at += most) {
      Tile<kCount>(leaf, c, at, std::min(most, even_end - at));
    }
    if (even_end < end) Tile<1>(leaf, c, even_end, 1);
  }

  // Takes kCount elements at a time.
  template <size_t kCount>
  static FNOPT_INLINE void Tile(const Leaf& leaf, const Coefficients& c, size_t at, size_t size) {
    const auto moment = [&](size_t k) FNOPT_LAMBDA {
      return k < kMoments ? static_cast<M*>(leaf.moments[k]) + at : nullptr;
    };
    P* const param = static_cast<P*>(leaf.param) + at;
    const G* const grad = static_cast<const G*>(leaf.grad) + at;
    alignas(64) uint32_t noise[kCount][kTile / kCount];
    if constexpr (kStochastic) {
      uint32_t position = leaf.noise_key + at;
      for (size_t i = 0; i < size / kCount; ++i, position += kCount) {
        Each<kCount>([&](size_t k) FNOPT_LAMBDA { noise[k][i] = Mix(position + k); });
      }
    }
    const T factor = leaf.grad_factor;
    if constexpr (std::is_same_v<M, Code>) {
      WithCodes<kCount>(param, grad, moment(0), moment(1), factor, c, noise, size);
    } else {
      WithFloats<kCount>(param, grad, moment(0), moment(1), moment(2), factor, c, noise, size);
    }
  }

  template <size_t kCount>
  static FNOPT_INLINE void WithFloats(P* __restrict param, const G* __restrict grad,
                                      M* __restrict first, M* __restrict second,
                                      M* __restrict third, T factor, const Coefficients& c,
                                      const uint32_t (&noise)[kCount][kTile / kCount],
                                      size_t size) {
    for (size_t i = 0, at = 0; i < size / kCount; ++i, at += kCount) {
      auto p = Load<kCount>(param + at);
      const auto g = Load<kCount>(grad + at);
      std::array<M, kCount> x{}, y{}, z{};
      if constexpr (kMoments > 0) x = Load<kCount>(first + at);
      if constexpr (kMoments > 1) y = Load<kCount>(second + at);
      if constexpr (kMoments > 2) z = Load<kCount>(third + at);
      Each<kCount>([&](size_t k) FNOPT_LAMBDA {
        const uint32_t bits = kStochastic ? noise[k][i] : 0;
        T moments[] = {Widen(x[k]), Widen(y[k]), Widen(z[k])};
        const T moved = Rule::Apply(c, Widen(p[k]), Widen(g[k]) * factor, moments);
        x[k] = Narrow<M, kStochastic, kAllBFloat16>(moments[0], bits & 0xffff);
        y[k] = Narrow<M, kStochastic, kAllBFloat16>(moments[1], bits & 0xffff);
        z[k] = Narrow<M, kStochastic, kAllBFloat16>(moments[2], bits & 0xffff);
        p[k] = Narrow<P, kStochastic, kAllBFloat16>(moved, bits >> 16);
      });
      if constexpr (kMoments > 0) Store(x, first + at);
      if constexpr (kMoments > 1) Store(y, second + at);
      if constexpr (kMoments > 2) Store(z, third + at);
      if constexpr (kMovesParam) Store(p, param + at);
    }
  }

  template <size_t kCount>
  static FNOPT_INLINE void WithCodes(P* __restrict param, const G* __restrict grad,
                                     Code* __restrict m_codes, Code* __restrict v_codes, T factor,
                                     const Coefficients& c,
                                     const uint32_t (&noise)[kCount][kTile / kCount], size_t size) {
    using namespace eight_bit;
    alignas(64) BFloat16 sizes[kTile], units[kTile], vs[kTile];
    alignas(64) uint16_t firsts[kTile], seconds[kTile];
    alignas(64) float new_m[kCount][kTile / kCount], new_v[kCount][kTile / kCount];
    for (size_t i = 0; i < size; ++i) {
      Decode(static_cast<int8_t>(m_codes[i]), static_cast<uint8_t>(v_codes[i]), sizes[i], units[i],
             vs[i]);
    }
    for (size_t i = 0, at = 0; i < size / kCount; ++i, at += kCount) {
      auto p = Load<kCount>(param + at);
      const auto g = Load<kCount>(grad + at);
      const auto s = Load<kCount>(sizes + at), u = Load<kCount>(units + at);
      const auto v = Load<kCount>(vs + at);
      Each<kCount>([&](size_t k) FNOPT_LAMBDA {
        T moments[kMostMoments] = {(Widen(s[k]) - kOffset) * Widen(u[k]), Widen(v[k])};
        const T moved = Rule::Apply(c, Widen(p[k]), ClampGradient(Widen(g[k]) * factor), moments);
        p[k] = Narrow<P, true, kAllBFloat16>(moved, noise[k][i] >> 16);
        new_m[k][i] = moments[0], new_v[k][i] = moments[1];
      });
      Store(p, param + at);
    }
    for (size_t i = 0; i < size / kCount; ++i) {
      std::array<uint16_t, kCount> halves;
      Each<kCount>([&](size_t k) FNOPT_LAMBDA {
        halves[k] = EncodeSecond(new_v[k][i], noise[k][i] & 0xffff) >> 16;
      });
      Store(halves, seconds + kCount * i);
    }
    for (size_t i = 0; i < size; ++i) units[i] = InverseUnit(seconds[i]);
    for (size_t i = 0; i < size / kCount; ++i) {
      const auto u = Load<kCount>(units + kCount * i);
      std::array<uint16_t, kCount> halves;
      Each<kCount>([&](size_t k) FNOPT_LAMBDA {
        halves[k] = EncodeFirst(new_m[k][i], Widen(u[k]), noise[k][i]) >> 16;
      });
      Store(halves, firsts + kCount * i);
    }
    for (size_t i = 0; i < size; ++i) Finish(firsts[i], seconds[i], m_codes[i], v_codes[i]);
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
