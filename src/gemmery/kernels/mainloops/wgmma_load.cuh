// The load warps of the wgmma mainloop. They run ahead of the math warps, across tiles too.
//
// The copy engine fetches a K step where it can. It only knows the edges of the whole matrix, so
// threads copy a step that ends at a group's or a partition's edge, and operands with no tensor map.

// The copy engine is slower to fill in zeros than to load. So rows of M or N past the matrix's edge
// are left as they are: their sums are never stored. `rows` are the rows of the tile that get loaded.
template <class Operand> DEVICE u32 fetched_bytes(int rows) {
  const u32 lines = least(most(rows, 0), Operand::EXTENT);
  return (Operand::K_MAJOR ? lines : ceil_div(lines, Operand::LINE) * Operand::LINE) * TILE_K *
         sizeof(typename Operand::Element);
}

// The SHARERS blocks that need the same tile each fetch a slice of its lines, for all of them. A
// slice that the edge cuts short has a map of its own, with a smaller box.
template <class Operand, int SHARERS> DEVICE void fetch(const Ring& ring, const OperandMaps& maps, const Matrix& matrix,
                                                        const Work& work, int part, int mn, int rows, int k, u32 sharer,
                                                        u16 sharers) {
  constexpr int INNER = Operand::K_MAJOR ? TILE_K : Operand::EXTENT,
                SLICE = (Operand::K_MAJOR ? Operand::EXTENT : TILE_K) / SHARERS;
  const int line = sharer * SLICE;
  const TensorMap& map = Operand::K_MAJOR && rows - line < SLICE && mn + line > 0 ? maps.edge : maps.first;
#pragma unroll
  for (int along = 0; along < INNER; along += Operand::LINE) {
    const int tile_mn = Operand::K_MAJOR ? line : along, tile_k = Operand::K_MAJOR ? along : line;
    if (tile_mn >= rows) return;
    const u32 box = ring.tiles() + Operand::OFFSET + tile_offset<Operand>(part * Operand::EXTENT + tile_mn, tile_k);
    const auto at = box_at(matrix, work.batch, (Operand::K_MAJOR ? k : mn) + along, (Operand::K_MAJOR ? mn : k) + line);
    if constexpr (SHARERS == 1) ptx::load_box(box, map, at, ring.full());
    else ptx::multicast_box(box, map, at, ring.full(), sharers);
  }
}

DEVICE void fetch_stage(const Params& params, const Ring& ring, const Work& work, int k) {
  constexpr u32 ONE_COLUMN = (1 << CLUSTER_M) - 1, ONE_ROW = ((1 << CLUSTER) - 1) / ONE_COLUMN;
  const int a_rows = RAGGED_ROWS ? TILE_M : work.m_end - work.m, b_rows = work.problem->n - work.n;
  ptx::arrive_expecting(ring.full(), fetched_bytes<A>(a_rows) + PRODUCTS * fetched_bytes<B>(b_rows));
  fetch<A, CLUSTER_N>(ring, params.a_maps, work.problem->a, work, 0, work.m, a_rows, k, rank_n(), ONE_ROW << rank_m());
#pragma unroll
  for (int p = 0; p < PRODUCTS; ++p)
    fetch<B, CLUSTER_M>(ring, params.b_maps[p], work.problem->b[p], work, p, work.n, b_rows, k, rank_m(),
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
