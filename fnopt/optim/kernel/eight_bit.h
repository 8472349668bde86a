// The codes of encoding.py, which explains them. Each function is the body of a loop of its own.
// Those that fit 16 bits take twice as many elements at once as those that need 32.
#pragma once

#include "formats.h"

namespace fnopt::eight_bit {

constexpr int32_t kOctave = 1 << 23, kOriginOctave = 61, kOffsetOctave = 123;
constexpr int32_t kFineFrom = 12, kFineOctaves = 54, kOctaves = 93, kNotFinite = -128;
constexpr float kOffset = 1.0f / 16, kLargestGradient = 11585;

// As signed integers, floats are ordered where they are positive, and as unsigned ones, by their
// size where they are negative. The sum turns an infinity into NaN.
FNOPT_INLINE float ClampGradient(float g) {
  const int32_t below = Min(BitCast<int32_t>(g), BitCast<int32_t>(kLargestGradient));
  return BitCast<float>(Min<uint32_t>(below, BitCast<uint32_t>(-kLargestGradient))) + (g - g);
}

// The upper 16 bits of the second moment, if its code is not 0.
FNOPT_INLINE int16_t BitsOf(int16_t code) {
  const int16_t coarse = Max<int16_t>(code + 3 * kFineFrom, 4 * code - 12 * kFineOctaves);
  return (kOriginOctave << 7) + (Min<int16_t>(4 * code, coarse) << 5);
}

FNOPT_INLINE int16_t Unit(int16_t v_bits) { return (int16_t(v_bits >> 1) + (127 << 6)) & 0x7f80; }

// The first moment is (size - kOffset) * unit.
FNOPT_INLINE void Decode(int16_t m_code, int16_t v_code, BFloat16& size, BFloat16& unit,
                         BFloat16& v) {
  const int16_t v_bits = BitsOf(v_code), m_bits = Max<int16_t>(m_code, -m_code) << 3;
  const int16_t is_nan = int16_t(m_bits << 5) >> 15;  // Only kNotFinite reaches the sign bit.
  size = static_cast<BFloat16>((kOffsetOctave << 7) + m_bits);
  unit = static_cast<BFloat16>(Unit(v_bits) | (m_code & 0x8000));
  v = static_cast<BFloat16>((v_bits > kOriginOctave << 7 ? v_bits : 0) | is_nan);
}

// The code times 2^23, or all ones if `v` is not finite.
FNOPT_INLINE uint32_t EncodeSecond(float v, uint32_t noise) {
  constexpr uint32_t kLow = 3u * kFineFrom * kOctave, kHigh = kLow + 3u * kFineOctaves * kOctave;
  const int32_t bits = BitCast<int32_t>(v);
  const uint32_t octaves = Min(Max(bits - kOriginOctave * kOctave, kOctave), kOctaves * kOctave);
  const uint32_t exact = Min(Max(octaves + kLow, 4 * octaves), octaves + kHigh);
  return ((exact + (noise << 7) + 64 - kLow) & -uint32_t{bits != 0}) | -uint32_t{!(v < INFINITY)};
}

FNOPT_INLINE BFloat16 InverseUnit(uint16_t second) {
  return static_cast<BFloat16>((254 << 7) - Unit(BitsOf(second >> 7)));
}

// The size of the code times 2^19, under the sign of `m`.
FNOPT_INLINE uint32_t EncodeFirst(float m, float inverse_unit, uint32_t noise) {
  const float size = std::abs(m) * inverse_unit + kOffset;
  const uint32_t bits = BitCast<uint32_t>(size) - kOffsetOctave * kOctave;
  return (bits + ((noise & 255) << 11) + 1024) | (BitCast<uint32_t>(m) & 0x80000000);
}

// From the upper halves of the two results above.
FNOPT_INLINE void Finish(int16_t first, int16_t second, Code& m_code, Code& v_code) {
  const int16_t size = Min<int16_t>((first & 0x7fff) >> 3, 127), sign = first >> 15;
  const int16_t code = (size ^ sign) - sign, is_nan = second >> 15;
  m_code = static_cast<Code>((code & ~is_nan) | (kNotFinite & is_nan));
  v_code = static_cast<Code>(second >> 7);
}

}  // namespace fnopt::eight_bit
