#pragma once
// Conversions of the 8-bit floats. As in PyTorch, e4m3 saturates at 448 and e5m2 overflows to infinity.

namespace ls {

// e5m2 is the upper byte of a float16.
LS_DEVICE float to_float(e5m2 x) { return to_float(f16{u16(x.bits << 8)}); }

LS_DEVICE float to_float(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return to_float(f16{u16(pair)});
#else
  const u32 bits = x.bits & 0x7f;  // in a float16's fields they mean 256 times less
  const float magnitude = 256.0f * to_float(f16{u16(bits == 0x7f ? 0x7fff : bits << 7)});
  return __uint_as_float(__float_as_uint(magnitude) | u32(x.bits & 0x80) << 24);
#endif
}

// The bits nearest to `x`, ties to even, in a format with these FRACTION bits and this BIAS. At most LARGEST.
template <int FRACTION, int BIAS, u32 LARGEST>
LS_DEVICE u8 round_to_byte(float x) {
  constexpr int DROPPED = 23 - FRACTION;
  constexpr u32 LEAST_NORMAL = (128 - BIAS) << 23, ALIGNER = LEAST_NORMAL + (DROPPED << 23);
  const u32 bits = __float_as_uint(x), magnitude = bits & 0x7fffffff;
  // The last place of ALIGNER is a subnormal's, so adding it does the rounding.
  const u32 subnormal = __float_as_uint(fabsf(x) + __uint_as_float(ALIGNER)) - ALIGNER;
  const u32 normal = (magnitude - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  return x != x ? 0x7f : (bits >> 24 & 0x80) | (magnitude < LEAST_NORMAL ? subnormal : min_of(normal, LARGEST));
}

template <> LS_DEVICE e4m3 to<e4m3>(float x) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {u8(pair)};
#else
  return {round_to_byte<3, 7, 0x7e>(x)};
#endif
}

template <> LS_DEVICE e5m2 to<e5m2>(float x) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {u8(pair + (fabsf(x) >= 61440.0f))};  // the instruction stops at the last number, and infinity is next
#else
  return {round_to_byte<2, 15, 0x7c>(x)};
#endif
}

}  // namespace ls
