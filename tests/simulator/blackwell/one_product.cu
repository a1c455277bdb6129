// One tcgen05.mma of any kind, on an image of shared memory, added to given sums. `fault` plants one mistake.
enum Fault {
  NONE, NO_STORE_WAIT, NO_FENCE_AFTER_STORE, NO_PROXY_FENCE, NO_SCALES, SCALES_IN_ONE_QUARTER, SCALES_DIFFER,
  STORE_OVER_LIVE_OPERAND, STORE_OVER_LOAD, SUMS_AS_OPERAND, SUMS_OVER_OPERAND, NO_FINAL_WAIT,
};
// Bytes of the image, and columns of tensor memory.
constexpr u32 B = 4096, A_SCALES = 8192, B_SCALES = 8704, IMAGE = 9216;
constexpr u32 HELD_A = 128, HELD_A_SCALES = 136, HELD_B_SCALES = 140;

__device__ void copy_scales(u32 to, u32 from) {
  PTX("tcgen05.cp" GROUP ".32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(describe(from, 0, 128, 0)));
}

extern "C" __global__ void one_product(const uint4* image, const uint4* before, uint4* after, int n, int kind, u32 word,
                                       u64 flipped_bits, int holds_a, int fault) {
  __shared__ __align__(1024) uint4 staged[IMAGE / 16];
  __shared__ u64 done;
  __shared__ u32 base;
  const u32 t = threadIdx.x, start = shared(staged);
  for (int i = t; i < IMAGE / 16; i += 128) staged[i] = image[i];
  if (fault != NO_PROXY_FENCE) PLAIN("fence.proxy.async;");
  if (t == 0) initialise(shared(&done), 1);
  if (t < 32) allocate(&base, 256);
  __syncthreads();
  const u32 sums = base, own = sums + (t / 32 * 32 << 16);
  for (int i = 0; i < n; i += 4) store(own + i, before[(t * n + i) / 4]);
  for (int half = 0; half < 2; ++half) store(own + HELD_A + 4 * half, image[t / 8 * 16 + half * 8 + t % 8]);
  if (fault == SCALES_DIFFER || (fault == SCALES_IN_ONE_QUARTER && t < 32))
    store(own + HELD_A_SCALES, uint4{t, t, t, t});
  if (fault != NO_STORE_WAIT) PLAIN("tcgen05.wait::st.sync.aligned;");
  if (fault != NO_FENCE_AFTER_STORE) fence_before();
  __syncthreads();
  fence_after();
  if (t == 0) {
    const u32 a_scales = sums + HELD_A_SCALES, b_scales = sums + HELD_B_SCALES;
    if (fault < NO_SCALES || fault > SCALES_DIFFER) copy_scales(a_scales, start + A_SCALES);
    copy_scales(b_scales, start + B_SCALES);
    const u64 a = describe(start, 128, 256, 0), b = describe(start + B, 128, 256, 0) ^ flipped_bits;
#define CASE(number, kind, scales)                                                                   \
  case number:                                                                                       \
    if (holds_a) MMA(kind, "[%0], [%2], %3, %4" scales, sums, sums + HELD_A, b, word, 1, a_scales, b_scales); \
    else MMA(kind, "[%0], %1, %3, %4" scales, sums, a, b, word, 1, a_scales, b_scales);              \
    break;
    switch (kind) {
      CASE(0, "f16", "")
      CASE(1, "tf32", "")
      CASE(2, "i8", "")
      CASE(3, "f8f6f4", "")
      CASE(4, "mxf8f6f4.block_scale.scale_vec::1X", ", [%6], [%7]")
      CASE(5, "mxf4.block_scale.block32", ", [%6], [%7]")
      CASE(6, "mxf4nvf4.block_scale.block16", ", [%6], [%7]")
    }
    if (fault == SUMS_AS_OPERAND) MMA("f16", "[%0], [%2], %3, %4", sums + 64, sums, b, word, 0, 0, 0);
    if (fault == SUMS_OVER_OPERAND) MMA("f16", "[%0], [%2], %3, %4", sums + HELD_A, sums + HELD_A, b, word, 0, 0, 0);
    commit(shared(&done));
  }
  __syncthreads();
  if (fault == STORE_OVER_LIVE_OPERAND) store(own + HELD_A, uint4{});
  if (fault != NO_FINAL_WAIT) {
    wait(shared(&done), 0);
    fence_after();
    for (int i = 0; i < n; i += 4) after[(t * n + i) / 4] = load(own + i);
    if (fault == STORE_OVER_LOAD) store(own, uint4{});
    PLAIN("tcgen05.wait::ld.sync.aligned;");
  }
  __syncthreads();
  if (t < 32) release(sums, 256);
}
