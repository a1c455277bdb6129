// What the two test kernels share. BLOCKS is 1, or 2 for a pair.
using u32 = unsigned;
using u64 = unsigned long long;
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)
#define GROUP ".cta_group::" EXPANDED(BLOCKS)
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define PLAIN(text) asm volatile(text ::: "memory")

__device__ u32 shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ void fence_before() { PLAIN("tcgen05.fence::before_thread_sync;"); }
__device__ void fence_after() { PLAIN("tcgen05.fence::after_thread_sync;"); }
__device__ void initialise(u32 barrier, u32 count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}
__device__ void wait(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;)
    PTX("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done) : "r"(barrier), "r"(parity));
}
__device__ void allocate(u32* address, u32 columns) {
  PTX("tcgen05.alloc" GROUP ".sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared(address)), "r"(columns));
}
__device__ void release(u32 address, u32 columns) {
  PTX("tcgen05.dealloc" GROUP ".sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns));
}
__device__ void commit(u32 barrier) {
#if BLOCKS == 1
  PTX("tcgen05.commit" GROUP ".mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier));
#else
  PTX("tcgen05.commit" GROUP ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
      ::"r"(barrier), "h"((unsigned short)3));
#endif
}
__device__ uint4 load(u32 address) {
  uint4 v;
  PTX("tcgen05.ld.sync.aligned.32x32b.x4.b32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}
__device__ void store(u32 address, uint4 v) {
  PTX("tcgen05.st.sync.aligned.32x32b.x4.b32 [%4], {%0, %1, %2, %3};"
      ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(address));
}
__device__ u64 describe(u32 address, u64 leading, u64 stride, u64 swizzle) {
  return (address & 0x3ffff) >> 4 | leading / 16 << 16 | stride / 16 << 32 | 1ull << 46 | swizzle << 61;
}
// `operands` is the instruction's, from among: the sums %0, A as %1 or [%2], B %3, the word %4, the scales %6 and %7.
#define MMA(kind, operands, sums, a, b, word, adds, a_scales, b_scales)                                        \
  PTX("{ .reg .pred p; setp.ne.u32 p, %5, 0; tcgen05.mma" GROUP ".kind::" kind " " operands ", p; }"           \
      ::"r"(sums), "l"(u64(a)), "r"(u32(a)), "l"(b), "r"(word), "r"(u32(adds)), "r"(a_scales), "r"(b_scales))
