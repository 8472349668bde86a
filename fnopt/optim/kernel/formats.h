// The 16-bit floats, converted with integer operations that compilers can vectorize.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// A loop is compiled once for each instruction set, with all that it calls inside it.
#define FNOPT_LAMBDA __attribute__((always_inline))
#define FNOPT_INLINE inline FNOPT_LAMBDA

namespace fnopt {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Code : uint8_t {};  // Either of Adam's moments. Only the two together have a value.

template <class To, class From>
FNOPT_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

FNOPT_INLINE float Widen(float x) { return x; }
FNOPT_INLINE double Widen(double x) { return x; }
FNOPT_INLINE float Widen(BFloat16 x) { return BitCast<float>(static_cast<uint32_t>(x) << 16); }

// The difference between the exponent biases of float and Float16, in float's position.
constexpr uint32_t kRebias = (127 - 15) << 23;

FNOPT_INLINE float Widen(Float16 x) {
  const uint32_t sign = (static_cast<uint32_t>(x) & 0x8000) << 16;
  const int32_t magnitude = static_cast<int32_t>(x) & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
  const uint32_t subnormal = BitCast<uint32_t>(magnitude * 0x1p-24f);
  return BitCast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

FNOPT_INLINE Float16 ToFloat16(float x) {
  const uint32_t sign = (BitCast<uint32_t>(x) >> 16) & 0x8000;
  const uint32_t magnitude = BitCast<uint32_t>(x) & 0x7fffffff;
  const uint32_t normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are spaced as Float16's subnormals are, so this sum does the rounding.
  const uint32_t subnormal =
      BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
  const uint32_t number = magnitude < kRebias + (1 << 23) ? subnormal : std::min(normal, 0x7c00u);
  return static_cast<Float16>(sign | (x != x ? 0x7e00 : number));
}

// Rounds to one of the two neighbours in Float16, by 16 bits of `noise`. Below its smallest normal
// number, Float16 is spaced as in the octave above that number.
FNOPT_INLINE float RoundToFloat16(float x, uint32_t noise) {
  const float shift = std::abs(x) < 0x1p-14f ? 0x1p-14f : 0.0f;
  const uint32_t bits = (BitCast<uint32_t>(std::abs(x) + shift) + (noise >> 3)) & ~0x1fffu;
  return x != x ? x : std::copysign(BitCast<float>(bits) - shift, x);
}

// Rounds to nearest even or, if kStochastic, by 16 bits of `noise`.
//
// The carry could turn a NaN into a number, but only one with a payload in its low 16 bits. Neither
// the processor nor a BFloat16 makes such a NaN, so kFromBFloat16 spares the check.
template <class To, bool kStochastic, bool kFromBFloat16 = false, class From>
FNOPT_INLINE To Narrow(From x, [[maybe_unused]] uint32_t noise) {
  if constexpr (std::is_same_v<To, BFloat16>) {
    const uint32_t bits = BitCast<uint32_t>(x);
    const uint32_t carry = kStochastic ? noise : 0x7fff + ((bits >> 16) & 1);
    return static_cast<BFloat16>((!kFromBFloat16 && x != x ? 0x7fc00000 : bits + carry) >> 16);
  } else if constexpr (std::is_same_v<To, Float16>) {
    return ToFloat16(kStochastic ? RoundToFloat16(x, noise) : x);
  } else {
    return x;
  }
}

// For integers. By value, since GCC turns the references of std::min and std::max into branches.
template <class T>
FNOPT_INLINE T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FNOPT_INLINE T Max(T a, T b) {
  return a > b ? a : b;
}

// Reads one number, or two of 16 bits as one little-endian word. A shift and a mask widen a vector
// of such words, where a vector of 16-bit numbers needs shuffles, which are slow in AVX2.
template <size_t kCount, class S>
FNOPT_INLINE std::array<S, kCount> Load(const S* from) {
  if constexpr (kCount == 1) {
    return {*from};
  } else {
    static_assert(kCount == 2 && sizeof(S) == 2);
    uint32_t word;
    std::memcpy(&word, from, sizeof word);
    return {static_cast<S>(word & 0xffff), static_cast<S>(word >> 16)};
  }
}

template <size_t kCount, class S>
FNOPT_INLINE void Store(const std::array<S, kCount>& numbers, S* to) {
  if constexpr (kCount == 1) {
    *to = numbers[0];
  } else {
    const auto low = static_cast<uint32_t>(numbers[0]), high = static_cast<uint32_t>(numbers[1]);
    const uint32_t word = low | high << 16;
    std::memcpy(to, &word, sizeof word);
  }
}

// The same hash as `mix` in encoding.py.
FNOPT_INLINE uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

}  // namespace fnopt
