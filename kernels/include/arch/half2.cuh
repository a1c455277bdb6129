#pragma once
// half2 arithmetic: on two 16-bit floats at once, from sm_80 on.

namespace ls {

// Accumulators must be rounded two at a time. Given two scalar conversions, ptxas pairs them itself, in a
// place that makes it serialise the main loop's wgmmas (its message C7514).
template <class T> LS_DEVICE Vec<T, 2> round_half2(Vec<float, 2> x);

template <> LS_DEVICE Vec<f16, 2> round_half2<f16>(Vec<float, 2> x) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x[1]), "f"(x[0]));
  return bit_cast<Vec<f16, 2>>(bits);
}

template <> LS_DEVICE Vec<bf16, 2> round_half2<bf16>(Vec<float, 2> x) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x[1]), "f"(x[0]));
  return bit_cast<Vec<bf16, 2>>(bits);
}

template <class T> LS_DEVICE Vec<float, 2> to_floats(Vec<T, 2> x) { return {to_float(x[0]), to_float(x[1])}; }

#define LS_HALF2(NAME, OPCODE, T)                                                                    \
  LS_DEVICE Vec<T, 2> NAME(Vec<T, 2> a, Vec<T, 2> b) {                                               \
    u32 bits;                                                                                        \
    asm(OPCODE "." #T "x2 %0, %1, %2;" : "=r"(bits) : "r"(bit_cast<u32>(a)), "r"(bit_cast<u32>(b))); \
    return bit_cast<Vec<T, 2>>(bits);                                                                \
  }
#define LS_HALF2_OF_BOTH(NAME, OPCODE) LS_HALF2(NAME, OPCODE, f16) LS_HALF2(NAME, OPCODE, bf16)
LS_HALF2_OF_BOTH(min_half2, "min.NaN")
LS_HALF2_OF_BOTH(max_half2, "max.NaN")
// Naming the rounding keeps ptxas from fusing a multiply and an add.
#define LS_HALF2_ARITHMETIC(T) \
  LS_HALF2(add_half2, "add.rn", T) LS_HALF2(sub_half2, "sub.rn", T) LS_HALF2(mul_half2, "mul.rn", T)
LS_HALF2_ARITHMETIC(f16)
#if __CUDA_ARCH__ >= 900
LS_HALF2_ARITHMETIC(bf16)
#else
LS_DEVICE Vec<bf16, 2> fused(Vec<bf16, 2> a, Vec<bf16, 2> b, Vec<bf16, 2> c) {
  u32 bits;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;"
      : "=r"(bits) : "r"(bit_cast<u32>(a)), "r"(bit_cast<u32>(b)), "r"(bit_cast<u32>(c)));
  return bit_cast<Vec<bf16, 2>>(bits);
}

LS_DEVICE Vec<bf16, 2> add_half2(Vec<bf16, 2> a, Vec<bf16, 2> b) { return fused(b, {{{0x3f80}, {0x3f80}}}, a); }
LS_DEVICE Vec<bf16, 2> sub_half2(Vec<bf16, 2> a, Vec<bf16, 2> b) { return fused(b, {{{0xbf80}, {0xbf80}}}, a); }
LS_DEVICE Vec<bf16, 2> mul_half2(Vec<bf16, 2> a, Vec<bf16, 2> b) { return fused(a, b, {{{0x8000}, {0x8000}}}); }
#endif

}  // namespace ls
