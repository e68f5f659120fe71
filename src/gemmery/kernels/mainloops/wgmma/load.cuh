// The load warps of the wgmma mainloop. They run ahead of the math warps, across tiles too.
// One fetches A, one the Bs, and two any block scales.
//
// TMA fetches a K step where it can. It only knows the edges of the whole matrix, so
// threads copy a step that ends at a group's or a partition's edge, gathered operands, and those with no tensor map.

#include <Scheduler>

#include "mainloops/wgmma/scales.cuh"
#include "operands/stage.cuh"

// Fetches one work item's tiles of A, or of all the Bs. A small tile's K step lasts no longer than a few
// dozen of a lone thread's instructions, so all that does not depend on K is worked out first.
//
// The SHARERS blocks that need the same tile each fetch a slice of its lines, for all of them.
//
// TMA is slower to fill in zeros than to load. So rows of M or N past the matrix's edge are left as they
// are: their accumulators are never stored. A slice that the edge cuts short has a map of its own, with a smaller box.
template <class Operand, int PARTS, int SHARERS> struct Fetcher {
  static constexpr bool K_MAJOR = Operand::K_MAJOR;
  static constexpr int INNER = K_MAJOR ? Tile::K : Operand::EXTENT,
                       SLICE = (K_MAJOR ? Operand::EXTENT : Tile::K) / SHARERS;
  const TensorMap* maps[PARTS];
  Vector<int, 2 + Scheduling::BATCH_RANK> origins[PARTS];
  int line, rows;
  u32 bytes, sharers;

  DEVICE Fetcher(const OperandMaps* all_maps, const Matrix* matrices, const Work& work, int mn, int rows, u32 sharer,
                 u32 sharers)
      : line(sharer * SLICE), rows(rows), sharers(sharers) {
    const u32 lines = min_of(max_of(rows, 0), Operand::EXTENT);
    bytes = PARTS * (K_MAJOR ? lines : ceil_div(lines, Operand::LINE) * Operand::LINE) * Tile::K *
            sizeof(typename Operand::Element);
#pragma unroll
    for (int p = 0; p < PARTS; ++p) {
      maps[p] = K_MAJOR && rows - line < SLICE && mn + line > 0 ? &all_maps[p].edge : &all_maps[p].first;
      origins[p] = box_at(matrices[p], work.batch, K_MAJOR ? 0 : mn, K_MAJOR ? mn + line : line);
    }
  }

  // Gives each box's map, its coordinates, and its place in a stage.
  template <class Visit> DEVICE void each_box(int k, Visit visit) const {
#pragma unroll
    for (int along = 0; along < INNER; along += Operand::LINE) {
      const int tile_mn = K_MAJOR ? line : along, tile_k = K_MAJOR ? along : line;
      if (tile_mn >= rows) return;
#pragma unroll
      for (int p = 0; p < PARTS; ++p) {
        auto at = origins[p];
        at[0] += along;
        at[!K_MAJOR] += k;
        visit(*maps[p], at, Operand::OFFSET + tile_offset<Operand>(p * Operand::EXTENT + tile_mn, tile_k));
      }
    }
  }

  DEVICE void fetch(const Ring& ring, int k) const {
    ptx::arrive_expecting(ring.full(), bytes);
    each_box(k, [&](const TensorMap& map, const auto& at, u32 offset) {
      if constexpr (SHARERS == 1) ptx::load_box(ring.tiles() + offset, map, at, ring.full());
      else ptx::multicast_box(ring.tiles() + offset, map, at, ring.full(), sharers);
    });
  }
};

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
  const auto b = fetcher_of_b(params, work);
#pragma unroll 1
  for (int step = 0; step < min_of(steps.count, params.prefetch); ++step)
    b.each_box(steps.begin(step), [](const TensorMap& map, const auto& at, u32) { ptx::prefetch_box(map, at); });
}

DEVICE void clear_stage(const Ring& ring) {
#pragma unroll 1
  for (u32 offset = 16 * lane(); offset < Pipeline::STAGE_BYTES; offset += 16 * WARP)
    ptx::store_shared(ring.tiles() + offset, Vector<u32, 4>{});
  ptx::fence_async();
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
      const int k = steps.begin(step), k_count = steps.length(step);
      ring.wait_empty();
      if (Operands::BLOCK_SCALED && load_warp >= 2) RingScales::copy(ring, work, k);
      if (Pipeline::TMA_LOADS && (Pipeline::COPIES_STEPS ? k_count == Tile::K : steps.count > 0)) {
        copier.copy<true>(params, ring.tiles(), k, k_count);
        ring.arrive_after_copies(load_warp);
        if constexpr ((A::GATHERED && !A::ASYNC) || (B::GATHERED && !B::ASYNC)) ptx::sync_warp();
        if (!ptx::elect()) continue;
        if (!A::GATHERED && load_warp == 0) a.fetch(ring, k);
        else if (!B::GATHERED && (Pipeline::LOAD_WARPS == 2 || load_warp == 1)) b.fetch(ring, k);
        else ptx::arrive(ring.full());
      } else {
        if constexpr (Pipeline::COPIES_STEPS) copier.copy(params, ring.tiles(), k, k_count);
        else if (load_warp == 0) clear_stage(ring);
        ring.arrive_after_copies(load_warp);
        ptx::sync_warp();
        if (ptx::elect()) ptx::arrive(ring.full());
      }
    }
  }
  // A block must outlive the last arrivals that the rest of its cluster sends to it.
  if constexpr (CLUSTER > 1)
    for (int stage = 0; stage < Pipeline::STAGES; ++stage, ring.advance()) ring.wait_empty();
}
