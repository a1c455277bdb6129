"""Two tiny kernels that each try one feature of the driver, so that a failure points at that feature alone."""

from __future__ import annotations

from lightsched.runtime.program import (
    Argument,
    Array,
    LaunchRecord,
    PointerArgument,
    Program,
    Routine,
    SizeArgument,
    TensorMapArgument,
)
from lightsched.runtime.signature import Parameter

TILE_ROWS, TILE_COLUMNS = 8, 64

_LAST_ROWS = """
struct alignas(128) TensorMap { unsigned long long words[16]; };

extern "C" __global__ void last_rows(const __grid_constant__ TensorMap map, unsigned short* tile, int rows) {
  __shared__ alignas(128) unsigned short staged[8 * 64];
  __shared__ unsigned long long barrier;
  unsigned to = __cvta_generic_to_shared(staged), full = __cvta_generic_to_shared(&barrier);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(full) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(0), "r"(rows - 8), "r"(full) : "memory");
  }
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(full) : "memory");
  for (int i = threadIdx.x; i < 8 * 64; i += 128) tile[i] = staged[i];
}
"""

_CLUSTER_RANKS = """
extern "C" __global__ void __cluster_dims__(2, 1, 1) cluster_ranks(int* ranks) {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  if (threadIdx.x == 0) ranks[blockIdx.x] = rank;
}
"""


def last_rows(arch: str = "sm_90a") -> Program:
    """Copies the last 8 rows of `x: float16[rows, 64]` through a tensor map."""
    x = Array("x", "input", "float16", ("rows", TILE_COLUMNS))
    tile = Array("tile", "output", "float16", (TILE_ROWS, TILE_COLUMNS))
    tensor_map = TensorMapArgument(0, 0, (TILE_COLUMNS, "rows"), (2 * TILE_COLUMNS,), (TILE_COLUMNS, TILE_ROWS), 0)
    arguments = (tensor_map, PointerArgument(1), SizeArgument("int32", "rows"))
    return _program(arch, "last_rows", _LAST_ROWS, ("rows",), (x, tile), arguments, blocks=1, cluster=1)


def cluster_ranks(arch: str = "sm_90a") -> Program:
    """Gives each of 4 blocks' rank in its cluster of 2."""
    ranks = Array("ranks", "output", "int32", (4,))
    return _program(arch, "cluster_ranks", _CLUSTER_RANKS, (), (ranks,), (PointerArgument(0),), blocks=4, cluster=2)


def _program(
    arch: str,
    name: str,
    source: str,
    dims: tuple[str, ...],
    buffers: tuple[Array, ...],
    arguments: tuple[Argument, ...],
    blocks: int,
    cluster: int,
) -> Program:
    launch = LaunchRecord(
        kernel=name,
        when=1,
        blocks=blocks,
        threads=128,
        shared_bytes=0,
        cluster=cluster,
        arguments=arguments,
        writes=(len(buffers) - 1,),
    )
    parameters = tuple(Parameter(array.name, array.role, array.dtype, array.shape) for array in buffers)
    routine = Routine(name=name, dims=dims, parameters=parameters, buffers=buffers, launches=(launch,))
    return Program(target=arch, arch=arch, functions=(routine,), kernels={name: source})
