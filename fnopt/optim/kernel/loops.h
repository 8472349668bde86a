// The loops over a buffer: a rule's step, and the sum behind a gradient norm.
#pragma once

#include <cstddef>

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

// P, G and M are the types in which the parameter, gradient and moments are stored.
template <class Rule, class P, class G, class M, bool kStochastic, bool kMovesParam>
struct Step {
  using T = decltype(Widen(P{}));
  using Coefficients = typename Rule::Coefficients;
  static_assert(sizeof(Coefficients) <= sizeof(Leaf::coefficients));
  static constexpr size_t kMoments = Rule::kMoments;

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
    Coefficients c;  // A copy, so that no store can alias it.
    std::memcpy(&c, leaf.coefficients, sizeof c);
    Loop<kCount>(static_cast<P*>(leaf.param), static_cast<const G*>(leaf.grad),
                 static_cast<M*>(leaf.moments[0]), static_cast<M*>(leaf.moments[1]),
                 static_cast<M*>(leaf.moments[2]), leaf.grad_factor, c, leaf.noise_key, begin, end);
  }

  // Takes kCount elements at a time.
  template <size_t kCount>
  static FNOPT_INLINE void Loop(P* __restrict param, const G* __restrict grad,
                                M* __restrict first, M* __restrict second, M* __restrict third,
                                T factor, const Coefficients& c, uint32_t key, size_t begin,
                                size_t end) {
    uint32_t position = key + static_cast<uint32_t>(begin);
    for (size_t i = begin; i < end; i += kCount, position += kCount) {
      auto p = Load<kCount>(param + i);
      const auto g = Load<kCount>(grad + i);
      std::array<M, kCount> x{}, y{}, z{};
      if constexpr (kMoments > 0) x = Load<kCount>(first + i);
      if constexpr (kMoments > 1) y = Load<kCount>(second + i);
      if constexpr (kMoments > 2) z = Load<kCount>(third + i);

      Update(p[0], Widen(g[0]) * factor, x[0], y[0], z[0], c, Mix(position));
      if constexpr (kCount == 2) {
        Update(p[1], Widen(g[1]) * factor, x[1], y[1], z[1], c, Mix(position + 1));
      }

      if constexpr (kMoments > 0) Store(x, first + i);
      if constexpr (kMoments > 1) Store(y, second + i);
      if constexpr (kMoments > 2) Store(z, third + i);
      if constexpr (kMovesParam) Store(p, param + i);
    }
  }

  static FNOPT_INLINE void Update(P& param, T grad, M& x, M& y, M& z, const Coefficients& c,
                                  uint32_t noise) {
    T moved;
    if constexpr (std::is_same_v<M, Code>) {
      T moments[kMostMoments] = {};
      int32_t m_code = static_cast<int8_t>(x), v_code = static_cast<uint8_t>(y);
      eight_bit::Decode(m_code, v_code, moments[0], moments[1]);
      moved = Rule::Apply(c, Widen(param), eight_bit::ClampGradient(grad), moments);
      eight_bit::Encode(moments[0], moments[1], noise & 0xffff, m_code, v_code);
      x = static_cast<Code>(m_code), y = static_cast<Code>(v_code);
    } else {
      T moments[] = {Widen(x), Widen(y), Widen(z)};
      moved = Rule::Apply(c, Widen(param), grad, moments);
      if constexpr (kMoments > 0) x = Narrow<M, kStochastic>(moments[0], noise & 0xffff);
      if constexpr (kMoments > 1) y = Narrow<M, kStochastic>(moments[1], noise & 0xffff);
      if constexpr (kMoments > 2) z = Narrow<M, kStochastic>(moments[2], noise & 0xffff);
    }
    if constexpr (kMovesParam) param = Narrow<P, kStochastic>(moved, noise >> 16);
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
