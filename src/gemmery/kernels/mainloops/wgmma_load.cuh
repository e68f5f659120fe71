// The load warps of the wgmma mainloop. They run ahead of the math warps, across tiles too.
//
// The copy engine fetches a K step where it can. It only knows the edges of the whole matrix, so
// threads copy a step that ends at a group's or a partition's edge, and operands with no tensor map.

// The SHARERS blocks that need the same tile each fetch a slice of its lines, for all of them.
template <class Operand, int SHARERS> DEVICE void fetch(const Ring& ring, const TensorMap& map, const Matrix& matrix,
                                                        const Work& work, int part, int mn, int k, u32 sharer,
                                                        u16 sharers) {
  constexpr int INNER = Operand::K_MAJOR ? TILE_K : Operand::EXTENT,
                OUTER = Operand::K_MAJOR ? Operand::EXTENT : TILE_K;
  const int line = sharer * (OUTER / SHARERS);
#pragma unroll
  for (int along = 0; along < INNER; along += Operand::LINE) {
    const int tile_mn = Operand::K_MAJOR ? line : along, tile_k = Operand::K_MAJOR ? along : line;
    const u32 box = ring.tiles() + Operand::OFFSET + tile_offset<Operand>(part * Operand::EXTENT + tile_mn, tile_k);
    const auto at = box_at(matrix, work.batch, (Operand::K_MAJOR ? k : mn) + along, (Operand::K_MAJOR ? mn : k) + line);
    if constexpr (SHARERS == 1) ptx::load_box(box, map, at, ring.full());
    else ptx::multicast_box(box, map, at, ring.full(), sharers);
  }
}

DEVICE void fetch_stage(const Params& params, const Ring& ring, const Work& work, int k) {
  constexpr u32 ONE_COLUMN = (1 << CLUSTER_M) - 1, ONE_ROW = ((1 << CLUSTER) - 1) / ONE_COLUMN;
  ptx::arrive_expecting(ring.full(), STAGE_BYTES);
  fetch<A, CLUSTER_N>(ring, params.a_map, work.problem->a, work, 0, work.m, k, rank_n(), ONE_ROW << rank_m());
#pragma unroll
  for (int p = 0; p < PRODUCTS; ++p)
    fetch<B, CLUSTER_M>(ring, params.b_map[p], work.problem->b[p], work, p, work.n, k, rank_m(),
                        ONE_COLUMN << rank_n() * CLUSTER_M);
}

DEVICE void clear_stage(const Ring& ring) {
#pragma unroll 1
  for (u32 offset = 16 * lane(); offset < STAGE_BYTES; offset += 16 * WARP)
    ptx::store_shared(ring.tiles() + offset, Vector<u32, 4>{});
  ptx::fence_async();
}

DEVICE void load_tiles(const Params& params, u32 load_warp) {
  Scheduler scheduler(params);
  Ring ring;
  for (Work work; scheduler.next(work);) {
    const Steps steps(work);
    const StageCopier<WARPGROUP> copier(work);
#pragma unroll 1
    for (int step = 0; step < stages_for(steps); ++step, ring.advance()) {
      const int k = steps.begin(step), k_count = steps.length(step);
      ring.wait_empty();
      if (TMA_LOADS && (THREAD_LOADS ? k_count == TILE_K : k_count > 0)) {
        if (!ptx::elect()) continue;
        if (load_warp == 0) fetch_stage(params, ring, work, k);
        else ptx::arrive(ring.full());
      } else {
        if constexpr (THREAD_LOADS) {
          copier.copy(params, ring.tiles(), k, k_count);
          ptx::track_copies(ring.full());
        } else {
          clear_stage(ring);
        }
        ptx::sync_warp();
        if (ptx::elect()) ptx::arrive(ring.full());
      }
    }
  }
  // A block must outlive the last arrivals that the rest of its cluster sends to it.
  if constexpr (CLUSTER > 1)
    for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.wait_empty();
}
