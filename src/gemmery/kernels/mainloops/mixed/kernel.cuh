// The kernel for narrow weights. It computes Dᵀ = Bᵀ·Aᵀ inside each tile: the weights are the instruction's A, decoded
// in registers, and the tile's rows are its N. Warpgroup 0 only loads.

#include <Block>

#include "epilogue/band_store.cuh"
#include "mainloops/mixed/load.cuh"
#include "mainloops/mixed/math.cuh"
#include "mainloops/mixed/slices.cuh"

DEVICE void multiply_tiles(const Params& params, u32 math_warp) {
  Scheduler scheduler(params);
  Ring ring;
  for (Work work = {&params.problem}; scheduler.next(work);) {
    prefetch_arguments<Pipeline::TILE_WARPS * WARP>(params, work, ptx::thread() - WARPGROUP);
    Accumulators accumulators = {};
    sum(ring, Steps(work).count, math_warp, accumulators);
    if (!add_slices(math_warp, accumulators.slots)) continue;
    if (!combine<float, WARPS_N, 1>(params, math_warp, accumulators)) break;
    store_bands<Pipeline::BANDS>(params, work, 16 * Pipeline::BANDS * math_warp, accumulators);
  }
}

KERNEL(Params) {
  const u32 warp_index = warp();
  if (warp_index == 0) Ring::create();
  else if (warp_index < 4) prefetch_first_steps(params, warp_index);
  ptx::sync_block();
  ptx::await_previous_kernel();

  take_role(
      warp_index, [&](u32 load_warp) INLINED { load_tiles(params, load_warp); },
      [&](u32 math_warp) INLINED { multiply_tiles(params, math_warp); });
}
