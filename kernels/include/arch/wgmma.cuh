#pragma once
// Hopper's tensor cores, which read B from shared memory, and A from there or from registers.

namespace ls {

#define LS_ACCUMULATORS_8 "%0, %1, %2, %3"
#define LS_ACCUMULATORS_16 LS_ACCUMULATORS_8 ", %4, %5, %6, %7"
#define LS_ACCUMULATORS_32 LS_ACCUMULATORS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LS_ACCUMULATORS_64 LS_ACCUMULATORS_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LS_ACCUMULATORS_128 LS_ACCUMULATORS_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LS_ACCUMULATORS_192 LS_ACCUMULATORS_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define LS_ACCUMULATORS_256 LS_ACCUMULATORS_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LS_FOUR(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define LS_SIXTEEN(C, i) LS_FOUR(C, i), LS_FOUR(C, i + 4), LS_FOUR(C, i + 8), LS_FOUR(C, i + 12)
#define LS_BIND_8(C) LS_FOUR(C, 0)
#define LS_BIND_16(C) LS_FOUR(C, 0), LS_FOUR(C, 4)
#define LS_BIND_32(C) LS_SIXTEEN(C, 0)
#define LS_BIND_64(C) LS_SIXTEEN(C, 0), LS_SIXTEEN(C, 16)
#define LS_BIND_128(C) LS_BIND_64(C), LS_SIXTEEN(C, 32), LS_SIXTEEN(C, 48)
#define LS_BIND_192(C) LS_BIND_128(C), LS_SIXTEEN(C, 64), LS_SIXTEEN(C, 80)
#define LS_BIND_256(C) LS_BIND_192(C), LS_SIXTEEN(C, 96), LS_SIXTEEN(C, 112)

// Starts d = a * b, or d += a * b if it `adds`, for 64 rows by N columns over 16 of K.
#define LS_WGMMA(T, N, DESCRIPTORS, ADDS, TRANSPOSES)                                                   \
  template <bool TRANSPOSE_A, bool TRANSPOSE_B>                                                         \
  LS_DEVICE void wgmma(T, float (&d)[N / 2], u64 a, u64 b, bool adds) {                                 \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " ADDS ", 0;\n"                                  \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" LS_ACCUMULATORS_##N "}, "   \
                 DESCRIPTORS ", adds, 1, 1, " TRANSPOSES "; }"                                          \
                 : LS_BIND_##N("+f")                                                                    \
                 : "l"(a), "l"(b), "r"(u32(adds)), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)));       \
  }
#define LS_WGMMA_WIDTHS(T)                          \
  LS_WGMMA(T, 64, "%32, %33", "%34", "%35, %36")    \
  LS_WGMMA(T, 128, "%64, %65", "%66", "%67, %68")   \
  LS_WGMMA(T, 192, "%96, %97", "%98", "%99, %100")  \
  LS_WGMMA(T, 256, "%128, %129", "%130", "%131, %132")
LS_WGMMA_WIDTHS(f16)
LS_WGMMA_WIDTHS(bf16)

// The same over 32 of K for 8-bit operands, which must both be K-major. Only the floats take signs.
#define LS_BYTE_WGMMA(A, B, SUM, C, TYPES, SIGNS, N, DESCRIPTORS, ADDS)                                 \
  LS_DEVICE void wgmma(A, B, SUM (&d)[N / 2], u64 a, u64 b, bool adds) {                                \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " ADDS ", 0;\n"                                  \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES " {" LS_ACCUMULATORS_##N "}, "   \
                 DESCRIPTORS ", adds" SIGNS "; }" : LS_BIND_##N(C) : "l"(a), "l"(b), "r"(u32(adds)));   \
  }
#define LS_BYTE_WGMMA_WIDTHS(...)                       \
  LS_BYTE_WGMMA(__VA_ARGS__, 64, "%32, %33", "%34")     \
  LS_BYTE_WGMMA(__VA_ARGS__, 128, "%64, %65", "%66")    \
  LS_BYTE_WGMMA(__VA_ARGS__, 192, "%96, %97", "%98")    \
  LS_BYTE_WGMMA(__VA_ARGS__, 256, "%128, %129", "%130")
#define LS_FP8_WGMMA(A, B) LS_BYTE_WGMMA_WIDTHS(A, B, float, "+f", "f32." #A "." #B, ", 1, 1")
#define LS_INT8_WGMMA(A, B, TYPES) LS_BYTE_WGMMA_WIDTHS(A, B, int, "+r", "s32." TYPES, "")
LS_FP8_WGMMA(e4m3, e4m3) LS_FP8_WGMMA(e4m3, e5m2) LS_FP8_WGMMA(e5m2, e4m3) LS_FP8_WGMMA(e5m2, e5m2)
LS_INT8_WGMMA(i8, i8, "s8.s8") LS_INT8_WGMMA(i8, u8, "s8.u8")
LS_INT8_WGMMA(u8, i8, "u8.s8") LS_INT8_WGMMA(u8, u8, "u8.u8")

// Starts d += a * b for 64 rows by N columns over 16 of K. Each warp holds its 16 rows of `a` as mma.sync would,
// and must leave them alone until a wait covers this product.
#define LS_WGMMA_FROM_REGISTERS(T, N, OPERANDS, TRANSPOSE)                                                    \
  template <bool TRANSPOSE_B>                                                                                 \
  LS_DEVICE void wgmma(T, float (&d)[N / 2], const u32 (&a)[4], u64 b) {                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" LS_ACCUMULATORS_##N "}, "   \
                 OPERANDS ", 1, 1, 1, " TRANSPOSE ";"                                                         \
                 : LS_BIND_##N("+f")                                                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSE_B)));                \
  }
#define LS_WGMMA_FROM_REGISTERS_WIDTHS(T)                                     \
  LS_WGMMA_FROM_REGISTERS(T, 8, "{%4, %5, %6, %7}, %8", "%9")                 \
  LS_WGMMA_FROM_REGISTERS(T, 16, "{%8, %9, %10, %11}, %12", "%13")            \
  LS_WGMMA_FROM_REGISTERS(T, 32, "{%16, %17, %18, %19}, %20", "%21")          \
  LS_WGMMA_FROM_REGISTERS(T, 64, "{%32, %33, %34, %35}, %36", "%37")          \
  LS_WGMMA_FROM_REGISTERS(T, 128, "{%64, %65, %66, %67}, %68", "%69")         \
  LS_WGMMA_FROM_REGISTERS(T, 192, "{%96, %97, %98, %99}, %100", "%101")       \
  LS_WGMMA_FROM_REGISTERS(T, 256, "{%128, %129, %130, %131}, %132", "%133")
LS_WGMMA_FROM_REGISTERS_WIDTHS(f16)
LS_WGMMA_FROM_REGISTERS_WIDTHS(bf16)

// Between other code's writes of a product's registers and the product.
LS_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
LS_DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once at most the newest PENDING groups are unfinished.
template <int PENDING>
LS_DEVICE void wait_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a read or a write of these registers across this point.
LS_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
LS_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
LS_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int COUNT>
LS_DEVICE void pin(T (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(registers[i]);
}

// Of each wgmma's 64 rows a warp has 16, laid out in its registers as mma.sync would leave them.
template <class Accumulator, class TileA, class TileB, int ROWS>
struct TensorCoreWarpgroup {
  static constexpr int WGMMAS = ROWS / 64, COLUMNS = TileB::OUTER;
  using A = typename TileA::Element;
  using B = typename TileB::Element;
  Accumulator acc[WGMMAS][COLUMNS / 2];

  LS_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < WGMMAS * COLUMNS / 2; ++i) acc[i / (COLUMNS / 2)][i % (COLUMNS / 2)] = 0;
  }

  // Starts a k-tile's k-blocks from `first`, as one group. `a` and `b` are the low words of the tiles' descriptors.
  template <int K_BLOCKS = 4>
  LS_DEVICE void multiply(u32 a, u32 b, bool adds, int first = 0) {
    begin_wgmmas();
#pragma unroll
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
#pragma unroll
      for (int i = 0; i < WGMMAS; ++i) {
        const u64 left = TileA::descriptor(a, i * 64, first + k_block), right = TileB::descriptor(b, 0, first + k_block);
        if constexpr (sizeof(A) == 1) wgmma(A{}, B{}, acc[i], left, right, adds || k_block > 0);
        else wgmma<!TileA::K_MAJOR, !TileB::K_MAJOR>(A{}, acc[i], left, right, adds || k_block > 0);
      }
    }
    commit_wgmmas();
  }
};

}  // namespace ls
