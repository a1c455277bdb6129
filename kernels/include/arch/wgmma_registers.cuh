#pragma once
// wgmma with its A operand in registers, and the steps of a product for kernels that keep several in flight.

#include "arch/wgmma.cuh"

namespace ls {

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
template <int COUNT>
LS_DEVICE void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(registers[i]);
}

template <int COUNT>
LS_DEVICE void pin(u32 (&fragments)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < COUNT * 4; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

}  // namespace ls
