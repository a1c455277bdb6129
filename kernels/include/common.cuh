#pragma once
// Types, conversions and vector accesses. Nothing here needs a CUDA header.

#define LS_DEVICE __device__ __forceinline__

namespace ls {

using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Narrow floats are storage only: all arithmetic on them is in float.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

template <class To, class From>
LS_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To result;
  memcpy(&result, &from, sizeof(To));
  return result;
}

LS_DEVICE float infinity() { return __uint_as_float(0x7f800000); }

LS_DEVICE float to_float(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

// Written as a shift, the upper half of a register would take two instructions.
LS_DEVICE float to_float(bf16 x) {
  float result;
  asm("mov.b32 %0, {0, %1};" : "=f"(result) : "h"(x.bits));
  return result;
}

// The nearest narrow float, ties to even.
template <class T> LS_DEVICE T to(float x);

template <> LS_DEVICE f16 to<f16>(float x) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

template <> LS_DEVICE bf16 to<bf16>(float x) {
  bf16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  const u32 bits = __float_as_uint(x);
  result.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

template <class T> LS_DEVICE float round_to(float x) { return to_float(to<T>(x)); }

// A float that rounds to 16 bits as `x` would: an inexact result is made odd, so that no tie is invented.
LS_DEVICE float narrow_to_odd(double x) {
  const float truncated = __double2float_rz(x);
  return double(truncated) == x ? truncated : __uint_as_float(__float_as_uint(truncated) | 1);
}

// For 0 <= x < 2^23. Two full-rate instructions, where the conversion unit runs at a quarter rate or less.
LS_DEVICE float small_to_float(u32 x) { return __uint_as_float(x | 0x4b000000) - 8388608.0f; }

// Float to integer: towards zero, saturating, and 0 for NaN.
LS_DEVICE int to_int(float x) { return __float2int_rz(x); }
LS_DEVICE int to_int(double x) { return x != x ? 0 : __double2int_rz(x); }
LS_DEVICE u32 to_u32(float x) { return __float2uint_rz(x); }
LS_DEVICE u32 to_u32(double x) { return x != x ? 0 : __double2uint_rz(x); }
LS_DEVICE i64 to_i64(float x) { return x != x ? 0 : __float2ll_rz(x); }
LS_DEVICE i64 to_i64(double x) { return x != x ? 0 : __double2ll_rz(x); }
LS_DEVICE u64 to_u64(float x) { return x != x ? 0 : __float2ull_rz(x); }
LS_DEVICE u64 to_u64(double x) { return x != x ? 0 : __double2ull_rz(x); }

// Unlike fmaxf and fminf, these propagate NaN.
template <class T> LS_DEVICE T max_of(T a, T b) { return a > b || a != a ? a : b; }
template <class T> LS_DEVICE T min_of(T a, T b) { return a < b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
template <> LS_DEVICE float max_of(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <> LS_DEVICE float min_of(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// The reciprocal is within one ulp, less than expf's own error, and unlike a division it has no branch.
LS_DEVICE float sigmoidf(float x) {
  float result;
  asm("rcp.approx.f32 %0, %1;" : "=f"(result) : "f"(1.0f + expf(-x)));
  return result;
}

LS_DEVICE double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

// For indices that are known not to be negative: unsigned division needs no correction for the sign.
LS_DEVICE int udiv(u32 a, u32 b) { return b ? a / b : 0; }
LS_DEVICE int umod(u32 a, u32 b) { return b ? a % b : 0; }
LS_DEVICE i64 udiv64(u64 a, u64 b) { return b ? a / b : 0; }
LS_DEVICE i64 umod64(u64 a, u64 b) { return b ? a % b : 0; }
// Changes no such index. Told that its top bit is clear, the compiler divides by 7 or 19 with one multiply and a shift.
LS_DEVICE u32 in_31_bits(u32 index) { return index & 0x7fffffff; }

// Integer arithmetic with no undefined case: it wraps, and dividing by zero gives 0.
template <int Bytes> struct Bits { using type = u32; };
template <> struct Bits<8> { using type = u64; };
template <class T> LS_DEVICE typename Bits<sizeof(T)>::type bits_of(T x) { return x; }
template <class T> LS_DEVICE bool is_negative(T x) { return T(-1) < T(1) && i64(x) < 0; }

template <class T> LS_DEVICE T wrap_add(T a, T b) { return T(bits_of(a) + bits_of(b)); }
template <class T> LS_DEVICE T wrap_sub(T a, T b) { return T(bits_of(a) - bits_of(b)); }
template <class T> LS_DEVICE T wrap_mul(T a, T b) { return T(bits_of(a) * bits_of(b)); }
template <class T> LS_DEVICE T wrap_neg(T a) { return wrap_sub(T(0), a); }
template <class T> LS_DEVICE T wrap_abs(T a) { return is_negative(a) ? wrap_neg(a) : a; }

template <class T> LS_DEVICE T trunc_div(T a, T b) {
  return b == 0 ? T(0) : is_negative(b) && b == T(-1) ? wrap_neg(a) : T(a / b);
}

template <class T> LS_DEVICE T trunc_mod(T a, T b) {
  return b == 0 ? T(0) : wrap_sub(a, wrap_mul(trunc_div(a, b), b));
}

template <class T> LS_DEVICE T floor_div(T a, T b) {
  return T(trunc_div(a, b) - (trunc_mod(a, b) != 0 && is_negative(a) != is_negative(b)));
}

template <class T> LS_DEVICE T floor_mod(T a, T b) {
  const T rest = trunc_mod(a, b);
  return rest != 0 && is_negative(a) != is_negative(b) ? T(rest + b) : rest;
}

template <class T> LS_DEVICE T shift_left(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(bits_of(a) << count) : T(0);
}

template <class T> LS_DEVICE T shift_right(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(a >> count) : T(is_negative(a) ? -1 : 0);
}

template <class T> LS_DEVICE u64 own_bits(T x) { return u64(x) & (~0ull >> (64 - 8 * sizeof(T))); }
template <class T> LS_DEVICE T popcount(T x) { return T(__popcll(own_bits(x))); }
template <class T> LS_DEVICE T leading_zeros(T x) { return T(__clzll(own_bits(x)) - (64 - 8 * sizeof(T))); }

// N consecutive elements, moved in accesses of up to 16 bytes. N is a power of two.
template <class T, int N>
struct Vec {
  T lanes[N];
  LS_DEVICE T& operator[](int lane) { return lanes[lane]; }
  LS_DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

template <int Bytes> struct Word { using type = uint4; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<2> { using type = u16; };
template <> struct Word<1> { using type = u8; };

template <int N, class T>
LS_DEVICE Vec<T, N> load_vec(const T* source) {
  using W = typename Word<N * sizeof(T)>::type;
  constexpr int WORDS = N * sizeof(T) / sizeof(W);
  Vec<W, WORDS> words;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) words[i] = reinterpret_cast<const W*>(source)[i];
  return bit_cast<Vec<T, N>>(words);
}

// From an input in global memory. Zeros where `valid` is false, and then nothing is read.
template <int N, class T>
LS_DEVICE Vec<T, N> load_vec(const T* source, bool valid) {
  if constexpr (N * sizeof(T) == 16) {
    // Behind a branch, the compiler would take the words apart and merge each lane by itself.
    uint4 words = {};
    asm("{ .reg .pred valid; setp.ne.u32 valid, %5, 0;\n"
        "  @valid ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(source), "r"(u32(valid)));
    return bit_cast<Vec<T, N>>(words);
  } else {
    return valid ? load_vec<N>(source) : Vec<T, N>{};
  }
}

// From memory that this kernel may have written, which the read-only cache would not show.
template <int N, class T>
LS_DEVICE Vec<T, N> load_vec(T* source, bool valid) {
  return valid ? load_vec<N>(source) : Vec<T, N>{};
}

template <int N, class T>
LS_DEVICE void store_vec(T* destination, const Vec<T, N>& value) {
  using W = typename Word<N * sizeof(T)>::type;
  constexpr int WORDS = N * sizeof(T) / sizeof(W);
  const auto words = bit_cast<Vec<W, WORDS>>(value);
#pragma unroll
  for (int i = 0; i < WORDS; ++i) reinterpret_cast<W*>(destination)[i] = words[i];
}

LS_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Left to itself the compiler may split a vector store to shared memory into words, which conflict.
template <int N, class T>
LS_DEVICE void store_shared(T* destination, const Vec<T, N>& value) {
  if constexpr (sizeof(value) == 16) {
    const auto words = bit_cast<uint4>(value);
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(destination)),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
  } else if constexpr (sizeof(value) == 8) {
    const auto words = bit_cast<uint2>(value);
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(shared_address(destination)),
                 "r"(words.x), "r"(words.y) : "memory");
  } else {
    store_vec(destination, value);
  }
}

}  // namespace ls

using namespace ls;
