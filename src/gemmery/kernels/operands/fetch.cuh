// Fetches one work item's tiles of A, or of all the Bs, by TMA. A small tile's K step lasts no longer than a
// few dozen of a lone thread's instructions, so all that does not depend on K is worked out first.
//
// The SHARERS blocks that need the same tile each fetch a slice of its lines, for all of them.
//
// TMA is slower to fill in zeros than to load. So rows of M or N past the matrix's edge are left as they
// are: their accumulators are never stored. A slice that the edge cuts short has a map of its own, with a smaller box.

#include "operands/copy.cuh"

// A gathered operand has no tensor map.
template <class A, class B, class Params> DEVICE void prefetch_maps(const Params& params) {
  if constexpr (!A::GATHERED) ptx::prefetch_map(params.a_maps.first);
  for (const OperandMaps& maps : params.b_maps)
    if constexpr (!B::GATHERED) ptx::prefetch_map(maps.first);
}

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

  // Brings the first `count` steps as far as the L2 cache.
  DEVICE void prefetch(const Steps& steps, int count) const {
#pragma unroll 1
    for (int step = 0; step < count; ++step)
      each_box(steps.begin(step), [](const TensorMap& map, const auto& at, u32) { ptx::prefetch_box(map, at); });
  }

  // Arrives at the barrier too.
  DEVICE void fetch(u32 stage, u32 barrier, int k) const {
    ptx::arrive_expecting(barrier, bytes);
    each_box(k, [&](const TensorMap& map, const auto& at, u32 offset) {
      if constexpr (SHARERS == 1) ptx::load_box(stage + offset, map, at, barrier);
      else ptx::multicast_box(stage + offset, map, at, barrier, sharers);
    });
  }
};
