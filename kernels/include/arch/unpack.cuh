// Packed 2-, 4- and 8-bit integers to 16-bit floats, two at a time and with no conversion instruction.
//
// An integer q ORed into the float16 1024 gives 1024 + q. Taking 1024 + zero from that is exact, so one
// multiplication rounds (q - zero) * scale just as computing it in float32 and rounding would.

namespace ls {

template <class T> constexpr int FRACTION_BITS = 10;
template <> constexpr int FRACTION_BITS<bf16> = 7;
template <> constexpr int FRACTION_BITS<e4m3> = 3;
template <> constexpr int FRACTION_BITS<e5m2> = 2;

LS_DEVICE u32 half2_of(u32 low, u32 high) { return low | high << 16; }

// (bits & MASK) | base, which the compiler would spend two instructions on.
template <u32 MASK>
LS_DEVICE u32 mask_into(u32 bits, u32 base) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "n"(MASK), "r"(base));
  return bits;
}

// a * b + c on pairs of T.
template <class T> LS_DEVICE u32 fma_half2(u32 a, u32 b, u32 c);

template <> LS_DEVICE u32 fma_half2<f16>(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <> LS_DEVICE u32 fma_half2<bf16>(u32 a, u32 b, u32 c) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  const auto half = [&](int shift) {  // exact before its rounding, for the operands used here
    const auto part = [&](u32 pair) { return to_float(bf16{u16(pair >> shift)}); };
    return to<bf16>(fmaf(part(a), part(b), part(c))).bits;
  };
  return half2_of(half(0), half(16));
#endif
}

// Fields `field` and `field + 16 / BITS` of a word, each less its zero. `zeros` is a pair of integers.
template <int BITS>
LS_DEVICE u32 unpack_half2(f16, u32 word, int field, u32 zeros) {
  if (BITS == 4 && field % 2) {  // left where it is, this one gives 1024 + 16 q, which saves a shift
    const u32 biased = mask_into<0x00f000f0>(word >> (field - 1) * 4, 0x64006400);
    return fma_half2<f16>(biased, 0x2c002c00, 0xd400d400 + (zeros << 4));  // biased / 16 - (64 + zero)
  }
  const u32 biased = mask_into<((1 << BITS) - 1) * 0x10001>(word >> field * BITS, 0x64006400);
  return fma_half2<f16>(biased, 0x3c003c00, 0xe400e400 + zeros);  // biased - (1024 + zero)
}

template <int BITS>
LS_DEVICE u32 unpack_half2(bf16, u32 word, int field, u32 zeros) {
  if (BITS == 8) {  // with seven bits of fraction the top bit must go apart, and the zeros can only be 128
    const u32 low = mask_into<0x007f007f>(word >> field * 8, 0x43004300);
    const u32 top = mask_into<0x00800080>(~word >> field * 8, 0x43004300);
    return fma_half2<bf16>(top, 0xbf80bf80, low);  // (128 + low bits) - (128 or 256)
  }
  const u32 biased = mask_into<((1 << BITS) - 1) * 0x10001>(word >> field * BITS, 0x43004300);
  return fma_half2<bf16>(biased, 0x3f803f80, 0xc300c300 + zeros);  // biased - (128 + zero)
}

// The same for 8-bit floats. Their bits move into T's fields, and a multiplication makes up for the other bias.
template <class Code, class T>
LS_DEVICE u32 widen_half2(T, u32 word, int field) {
  constexpr int FRACTION = FRACTION_BITS<T>, SHIFT = FRACTION - FRACTION_BITS<Code>;
  constexpr u32 BOTH = 0x10001, BIAS = (1 << (14 - FRACTION)) - 1, CODE_BIAS = (1 << (6 - FRACTION_BITS<Code>)) - 1;
  const u32 bytes = word << (1 - field) * 8;
  if (BIAS == CODE_BIAS) return bytes & 0xff00ff00;
  const u32 magnitudes = bytes >> (8 - SHIFT) & (0x7f << SHIFT) * BOTH;
  // From the first code that is no number, adding carries out, and that bit fills the exponent.
  constexpr u32 FIRST = FRACTION_BITS<Code> == 3 ? 0x7f : 0x7c, CARRY = 0x80 << SHIFT;
  const u32 filled = ((magnitudes + ((0x80 - FIRST) << SHIFT) * BOTH) & CARRY * BOTH) * (0x8000 / CARRY - 1);
  const u32 bits = mask_into<0x80008000>(bytes, magnitudes | filled);
  return fma_half2<T>(bits, ((2 * BIAS - CODE_BIAS) << FRACTION) * BOTH, 0x80008000);
}

// The same for e2m1, which has no NaN and a bias of 1. `doubled` is a pair of 0 or 1.
template <class T>
LS_DEVICE u32 widen_e2m1(T, u32 word, int field, u32 doubled = 0) {
  constexpr int FRACTION = FRACTION_BITS<T>;
  constexpr u32 BOTH = 0x10001, BIAS = (1 << (14 - FRACTION)) - 1;
  const u32 on_top = word << (3 - field) * 4;
  const u32 bits = mask_into<0x80008000>(on_top, on_top >> (13 - FRACTION) & (7 << (FRACTION - 1)) * BOTH);
  return fma_half2<T>(bits, ((2 * BIAS - 1) * BOTH + doubled) << FRACTION, 0x80008000);
}

// ((field ^ FLIP) - zero - offset) * scale for each field of `packed`; the last two may be left out. In each run of
// RUN fields, the hexadecimal digits of ORDER say which lane each field is, from the lowest up. With E2M1, a field's
// value as that stands for the difference, and a zero of 1 doubles it.
template <class T, int BITS, u32 FLIP, u64 ORDER, int RUN, int N, bool E2M1 = false, class Source>
LS_DEVICE Vec<T, N> unpack(const Source& packed, const Vec<int, N>& zeros, const Vec<T, N>* scales,
                           const Vec<T, N>* offsets = nullptr) {
  constexpr int FIELDS = 32 / BITS, APART = FIELDS / 2;
  constexpr u32 MINUS_ONES = FRACTION_BITS<T> == 10 ? 0xbc00bc00 : 0xbf80bf80;
  const auto lane_of = [](int field) { return field / RUN * RUN + int(ORDER >> field % RUN * 4 & 15); };
  const auto words = bit_cast<Vec<u32, N / FIELDS>>(packed);
  Vec<T, N> result;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const int field = i / APART * FIELDS + i % APART, low = lane_of(field), high = lane_of(field + APART);
    const u32 word = words[i / APART] ^ FLIP * (~0u / ((1 << BITS) - 1));
    const u32 zero = half2_of(zeros[low], zeros[high]);
    u32 pair = E2M1 ? widen_e2m1(T(), word, i % APART, zero) : unpack_half2<BITS>(T(), word, i % APART, zero);
    if (offsets) pair = fma_half2<T>(half2_of((*offsets)[low].bits, (*offsets)[high].bits), MINUS_ONES, pair);
    if (scales) pair = fma_half2<T>(pair, half2_of((*scales)[low].bits, (*scales)[high].bits), 0x80008000);
    result[low].bits = pair;
    result[high].bits = pair >> 16;
  }
  return result;
}

}  // namespace ls
