// The kernel for narrow weights. It computes Dᵀ = Bᵀ·Aᵀ inside each tile: the weights are the instruction's A, decoded
// in registers, and the tile's rows are its N. Warpgroup 0 only loads.

#include <Block>

#include "epilogue/band_store.cuh"
#include "mainloops/mixed/load.cuh"
#include "mainloops/mixed/math.cuh"

DEVICE void multiply_tiles(const Params& params, u32 math_warp) {
  Scheduler scheduler(params);
  Ring ring;
  for (Work work = {&params.problem}; scheduler.next(work);) {
    prefetch_arguments<Pipeline::TILE_WARPS * WARP>(params, work, ptx::thread() - WARPGROUP);
    Accumulators accumulators = {};
    sum(ring, Steps(work).count, math_warp, accumulators);
    if (!combine<float, Pipeline::TILE_WARPS, 1>(params, math_warp, accumulators)) break;
    store_bands<Pipeline::BANDS>(params, work, 16 * Pipeline::BANDS * math_warp, accumulators);
  }
}

KERNEL(Params) {
  const u32 warp_index = warp();
  if (warp_index == 0) Ring::create();
  else if (warp_index < 4) prefetch_first_steps(params, warp_index);
  ptx::sync_block();
  ptx::await_previous_kernel();

  if (warp_index < 4) {
    if constexpr (Pipeline::MATH_REGISTERS > 0) ptx::release_registers<Pipeline::LOAD_REGISTERS>();
    if (warp_index < Pipeline::LOAD_WARPS) load_tiles(params, warp_index);
  } else {
    if constexpr (Pipeline::MATH_REGISTERS > 0) ptx::claim_registers<Pipeline::MATH_REGISTERS>();
    multiply_tiles(params, warp_index - 4);
  }
}
