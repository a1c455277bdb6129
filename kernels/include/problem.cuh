#pragma once
// What holds for every Problem, the generated struct that a skeleton is instantiated with.

namespace ls {

// A Problem leaves out the constants that have these values. The skeletons say what they mean.
struct Defaults {
  static constexpr bool HAS_WHOLE_TILES = true, HAS_SLICES = false, HAS_BORDER = false, PROMOTES = false;
  static constexpr bool PING_PONG = false, PAIRED = false, MAY_HAVE_NO_K_TILES = false;
  static constexpr bool STORES_BY_TMA = false, STREAMS_OUTPUT = false, HEAVY_EPILOGUE = false, INTERLEAVES = false;
  static constexpr int CLUSTER_M = 1, CLUSTER_N = 1, A_BOX = 0, B_BOX = 0, LAST_K_BLOCKS = 4, SLICED_K_GROUPS = 1;
  static constexpr int ROW_GROUPS = 0, RESIDUAL_STEP = 0, STORE_WIDTH = 1, STORE_UNROLL = 1, PROMOTIONS = 1;
  static constexpr int K_BLOCK_SCALES = 0, PRODUCER_WARPS = 4;
  static constexpr int CORRECTION_WARPS = 0, CORRECTION_REGISTERS = 0;
  // attention/
  static constexpr bool IS_BOUNDED = false, HAS_EDGES = false, STORES_PARTIALS = false, STORES_RESULTS = true;
  static constexpr bool ZERO_IF_EMPTY = false, MENDS = false, IS_PERSISTENT = false, IS_CRAMPED = false;
  static constexpr bool HOLDS_QUERIES = false, HAS_WIDE_WEIGHTS = false, USES_STATISTICS = false, HAS_GATE = false;
  static constexpr bool HAS_GAPS = false, VALUES_ARE_KEYS = false, USES_FLOAT2 = false;
  static constexpr int HEAD_SLICES = 1;
  // reduce/
  static constexpr bool ACROSS = false, SPLIT = false, HAS_SPARE_ROWS = false, WHOLE_ROUNDS = false;
  static constexpr bool STORES_PARTIAL = false, STORES_ROW = false, STORES_COLUMNS = false;
  static constexpr int GATHERED = 0, HELD = 0, EXCHANGE_WORDS = 0, SHARED_BYTES = 0;
};

template <class T> __device__ T value_of();
template <class T> using Pointer = T*;

// In a class template: if WHEN holds, the Problem must have a hook NAME that can be called with this signature.
#define LS_HOOK(WHEN, NAME, ...)                                                                                 \
  template <class P, class Result, class... Parameters> static auto has_##NAME(Result (*)(Parameters...))        \
      -> decltype(Result(value_of<const P&>().NAME(value_of<Parameters>()...)), char());                         \
  template <class P> static int has_##NAME(...);                                                                 \
  static_assert(!(WHEN) || sizeof(has_##NAME<Problem>(Pointer<__VA_ARGS__>())) == 1,                             \
                "the Problem needs the hook " #NAME ": " #__VA_ARGS__)

}  // namespace ls
