// The 16-bit floats and the 8-bit moments, converted with integer operations that compilers can vectorize.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// A loop is compiled once for each instruction set, with all that it calls inside it.
#define FNOPT_INLINE inline __attribute__((always_inline))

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

// Drops 16 bits after adding `carry`, which decides the direction of the rounding.
FNOPT_INLINE BFloat16 ToBFloat16(float x, uint32_t carry) {
  return static_cast<BFloat16>((x != x ? 0x7fc00000 : BitCast<uint32_t>(x) + carry) >> 16);
}

// Rounds to nearest even or, if kStochastic, by 16 bits of `noise`.
template <class To, bool kStochastic, class From>
FNOPT_INLINE To Narrow(From x, [[maybe_unused]] uint32_t noise) {
  if constexpr (std::is_same_v<To, BFloat16>) {
    return ToBFloat16(x, kStochastic ? noise : 0x7fff + ((BitCast<uint32_t>(x) >> 16) & 1));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return ToFloat16(kStochastic ? RoundToFloat16(x, noise) : x);
  } else {
    return x;
  }
}

// The code of _eight_bit.py, which explains it.
namespace eight_bit {

constexpr int32_t kOctave = 1 << 23, kOrigin = 61 * kOctave, kOffsetBits = 123 * kOctave;
constexpr int32_t kFineFrom = 12, kFineOctaves = 54, kOctaves = 93, kNotFinite = -128;
constexpr int32_t kInfinity = 0x7f800000, kMagnitude = 0x7fffffff;
constexpr float kOffset = 1.0f / 16, kLargestGradient = 11585;

// By value, since GCC turns std::clamp's references into branches.
FNOPT_INLINE int32_t Clamp(int32_t x, int32_t low, int32_t high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

FNOPT_INLINE float ClampGradient(float g) {
  const float size = std::abs(g);
  return (size > kLargestGradient) & (size < INFINITY) ? std::copysign(kLargestGradient, g) : g;
}

FNOPT_INLINE int32_t BitsOf(int32_t v_code) {
  return kOrigin + ((4 * v_code - 3 * Clamp(v_code - kFineFrom, 0, 4 * kFineOctaves)) << 21);
}

FNOPT_INLINE int32_t Unit(int32_t v_bits) { return ((v_bits >> 1) + (127 << 22)) & kInfinity; }

FNOPT_INLINE void Decode(int32_t m_code, int32_t v_code, float& m, float& v) {
  const int32_t v_bits = BitsOf(v_code);
  const float size = (BitCast<float>((std::abs(m_code) << 19) + kOffsetBits) - kOffset) *
                     BitCast<float>(Unit(v_bits));
  m = m_code == kNotFinite ? NAN : m_code < 0 ? -size : size;
  v = m_code == kNotFinite ? NAN : v_code == 0 ? 0 : BitCast<float>(v_bits);
}

FNOPT_INLINE void Encode(float m, float v, int32_t noise, int32_t& m_code, int32_t& v_code) {
  const int32_t m_bits = BitCast<int32_t>(m) & kMagnitude, v_bits = BitCast<int32_t>(v) & kMagnitude;
  const int32_t octaves = Clamp(v_bits - kOrigin, kOctave, kOctaves * kOctave);
  const int32_t fine = Clamp(octaves - kFineFrom * kOctave, 0, kFineOctaves * kOctave);
  v_code = v == 0 ? 0 : (octaves + 3 * fine + (noise << 7) + 64) >> 23;

  const float size = std::abs(m) * BitCast<float>(254 * kOctave - Unit(BitsOf(v_code))) + kOffset;
  m_code = (BitCast<int32_t>(size) - kOffsetBits + ((noise & 255) << 11) + 1024) >> 19;
  m_code = m_code > 127 ? 127 : m_code;
  m_code = m < 0 ? -m_code : m_code;

  const bool finite = (m_bits > v_bits ? m_bits : v_bits) < kInfinity;
  m_code = finite ? m_code : kNotFinite;
  v_code = finite ? v_code : 255;
}

}  // namespace eight_bit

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
