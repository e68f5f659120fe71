// The warp-specialised kernel for Hopper. Warpgroup 0 only loads, and the others only multiply.
//
// The math warpgroups either share each tile, or take tiles in turn ("ping-pong"), so that one's
// epilogue runs while the other has the tensor cores.

#include <Block>

#include "epilogue/fragment_store.cuh"
#include "mainloops/wgmma/load.cuh"
#include "mainloops/wgmma/math.cuh"

// Blocks that skip rows drift apart along K. They still share their operands only if the L2 cache holds all of a
// wave's. So rows outside a whole matrix are multiplied too, and those outside a group unless K is this short.
constexpr int SHORT_K = 4096 / sizeof(B::Element);

DEVICE void multiply_tiles(const Params& params, u32 math_warp) {
  Scheduler scheduler(params);
  Mainloop mainloop(math_warp);
  FragmentStore<Accumulators> store(math_warp, mainloop.warp_row);
  const u32 group = math_warp / 4;
  u32 turn_phase = group ^ 1;  // Group 0's first turn is free.

  // In ping-pong, passes over the other group's item and its stages of the ring.
  auto next = [&](Work& work, bool after_other) {
    if (Pipeline::PINGPONG && after_other) {
      if (!scheduler.next(work)) return false;
      mainloop.ring.skip(stages_for(work));
    }
    return scheduler.next(work);
  };

  Work work = {&params.problem}, following = work;  // So that the compiler sees where a dense problem lies.
  for (bool more = next(work, group == 1); more; work = following) {
    prefetch_arguments<Pipeline::TILE_WARPS * WARP>(params, work, ptx::thread() - WARPGROUP);
    FragmentStore<Accumulators>::Arguments arguments;
    store.begin(params, work, arguments);
    if constexpr (Pipeline::PINGPONG) {
      ptx::wait(Ring::turn(group), turn_phase);
      turn_phase ^= 1;
      ptx::sync_warp();
    }
    // The last tile of a group may leave a warpgroup nothing. The others then have the tensor cores to themselves.
    if (Scheduling::CUTS_ROWS && Pipeline::TILE_WARPS > 4 && !Scheduling::SPLITS_IN_CLUSTER &&
        work.m + int(mainloop.group_row) >= work.m_end && params.problem.k <= SHORT_K) {
      more = next(following, true);
      mainloop.pass_over(stages_for(work) + ArgumentStages::COUNT);
      continue;
    }
    Accumulators accumulators;
    if constexpr (ptx::NEEDS_DEFINED_ACCUMULATORS) accumulators = {};
    mainloop.sum(params, work, accumulators, [&] {
      if (Pipeline::PINGPONG && lane() == 0) ptx::arrive(Ring::turn(group ^ 1));
      more = next(following, true);  // This hides behind the last wgmma.
    });
    if (!combine<C::Element, Pipeline::TILE_WARPS, 4>(params, math_warp, accumulators)) break;
    store.run(params, work, accumulators, arguments, ArgumentStages{mainloop.ring, group});
  }
  store.finish();
}

KERNEL(Params) {
  const u32 warp_index = warp();
  if (warp_index == 0) Ring::create();
  if (Pipeline::TMA_LOADS && ptx::thread() == WARP && params.problem.k > 0) prefetch_maps<A, B>(params);
  ptx::sync_block();
  if constexpr (CLUSTER > 1) ptx::sync_cluster<false>();
  if (Scheduling::KNOWS_FIRST_TILE && warp_index == 3) prefetch_first_steps(params);
  ptx::await_previous_kernel();

  take_role(
      warp_index, [&](u32 load_warp) INLINED { load_tiles(params, load_warp); },
      [&](u32 math_warp) INLINED { multiply_tiles(params, math_warp); });
}
