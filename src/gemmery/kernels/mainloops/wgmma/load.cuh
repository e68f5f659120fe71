// The load warps of the wgmma mainloop. They run ahead of the math warps, across tiles too.
// One fetches A, one the Bs, and two any block scales. The first also fetches the epilogue's full arguments.
//
// TMA fetches a K step where it can. Threads copy gathered operands, those with no tensor map, and, beside a gathered
// one, a step that ends at a group's edge.

#include <Scheduler>

#include "mainloops/wgmma/argument_stages.cuh"
#include "mainloops/wgmma/scales.cuh"
#include "operands/fetch.cuh"
#include "operands/stage.cuh"

// The ranks of the blocks in a cluster's first column and in its first row, as masks.
constexpr u32 ONE_COLUMN = (1 << Tile::CLUSTER_M) - 1, ONE_ROW = ((1 << CLUSTER) - 1) / ONE_COLUMN;

DEVICE Fetcher<A, 1, Tile::CLUSTER_N> fetcher_of_a(const Params& params, const Work& work) {
  const int rows = Scheduling::CUTS_ROWS ? Tile::M : work.m_end - work.m;
  return {&params.a_maps, &work.problem->a, work, work.m, rows, rank_n(), ONE_ROW << rank_m()};
}
DEVICE Fetcher<B, Operands::BS, Tile::CLUSTER_M> fetcher_of_b(const Params& params, const Work& work) {
  const int rows = work.problem->n - work.n;
  return {params.b_maps, work.problem->b, work, work.n, rows, rank_m(), ONE_COLUMN << rank_n() * Tile::CLUSTER_M};
}

// While the previous kernel ends, the first steps of B can already be on their way from memory.
DEVICE void prefetch_first_steps(const Params& params) {
  Work work;
  if (B::GATHERED || params.prefetch == 0 || !Scheduler(params).next(work) || !ptx::elect()) return;
  const Steps steps(work);
  fetcher_of_b(params, work).prefetch(steps, min_of(steps.count, params.prefetch));
}

DEVICE void clear_stage(const Ring& ring) {
#pragma unroll 1
  for (u32 offset = 16 * lane(); offset < Pipeline::STAGE_BYTES; offset += 16 * WARP)
    ptx::store_shared(ring.tiles() + offset, Vector<u32, 4>{});
  ptx::fence_async();
}

DEVICE void load_arguments(const Params& params, const Work& work, Ring& ring, u32 load_warp) {
#pragma unroll 1
  for (u32 stage = 0; stage < ArgumentStages::COUNT; ++stage, ring.advance()) {
    ring.wait_empty();
    if (load_warp == 0 && ArgumentStages::any_unread(work)) clear_stage(ring);
    ring.arrive_after_copies(load_warp);
    ptx::sync_warp();
    if (!ptx::elect()) continue;
    if (load_warp == 0) ArgumentStages::fetch(params, work, ring, stage * ArgumentStages::STAGE_PIECES);
    else ptx::arrive(ring.full());
  }
}

DEVICE void load_tiles(const Params& params, u32 load_warp) {
  Scheduler scheduler(params);
  Ring ring;
  for (Work work; scheduler.next(work);) {
    const Steps steps(work);
    StageCopier<WARPGROUP> copier(work);
    const auto a = fetcher_of_a(params, work);
    const auto b = fetcher_of_b(params, work);
#pragma unroll 1
    for (int step = 0; step < stages_for(steps); ++step, ring.advance()) {
      const int k = Pipeline::TRIMS_STEPS ? steps.origin + step * Tile::K : steps.begin(step),
                k_count = steps.length(step);
      ring.wait_empty();
      if (Operands::BLOCK_SCALED && load_warp >= 2 && step % Pipeline::SCALE_STEPS == 0)
        copy_scales(ring, work, steps, step, load_warp - 2);
      if (Pipeline::TMA_LOADS && (Pipeline::COPIES_STEPS ? k_count == Tile::K : steps.count > 0)) {
        copier.copy<true>(params, ring.tiles(), k, k_count);
        ring.arrive_after_copies(load_warp);
        if constexpr ((A::GATHERED && !A::ASYNC) || (B::GATHERED && !B::ASYNC)) ptx::sync_warp();
        if (!ptx::elect()) continue;
        if (!A::GATHERED && load_warp == 0) a.fetch(ring.tiles(), ring.full(), k);
        else if (!B::GATHERED && (Pipeline::LOAD_WARPS == 2 || load_warp == 1)) b.fetch(ring.tiles(), ring.full(), k);
        else ptx::arrive(ring.full());
      } else {
        if constexpr (Pipeline::COPIES_STEPS) copier.copy(params, ring.tiles(), k, k_count);
        else if (load_warp == 0) clear_stage(ring);
        ring.arrive_after_copies(load_warp);
        ptx::sync_warp();
        if (ptx::elect()) ptx::arrive(ring.full());
      }
    }
    load_arguments(params, work, ring, load_warp);
  }
  // A block must outlive the last arrivals that the rest of its cluster sends to it.
  if constexpr (CLUSTER > 1)
    for (int stage = 0; stage < Pipeline::STAGES; ++stage, ring.advance()) ring.wait_empty();
}
