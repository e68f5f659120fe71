// TMA knows only the edges of the whole matrix. Where K starts or ends anywhere, it loads the whole step, and the math
// warps zero what belongs to another group. They zero both operands, since either may hold NaN there.

#include <A>
#include <B>

#include "mainloops/ring.cuh"
#include "operands/copy.cuh"

struct Edges {
  static constexpr u32 THREADS = Pipeline::TILE_WARPS * WARP, FIRST_BARRIER = 8;
  int count, head, tail;  // The first step begins at `head`, and the last ends at `tail`.

  DEVICE Edges(const Steps& steps)
      : count(steps.count), head(steps.k_begin - steps.origin), tail(steps.k_end - steps.origin - (count - 1) * Tile::K) {}

  template <class Operand, int PARTS> static DEVICE void keep(u32 tiles, int begin, int end) {
    constexpr int SIZE = sizeof(typename Operand::Element), RUN = 16 / SIZE, RUNS = Tile::K / RUN;
    const u32 own = ptx::thread() % THREADS, tile = tiles + Operand::OFFSET;
    if constexpr (Operand::K_MAJOR) {
#pragma unroll 1
      for (u32 run = own; run < PARTS * Operand::EXTENT * RUNS; run += THREADS) {
        const int k = run % RUNS * RUN;
        const u32 at = tile + tile_offset<Operand>(run / RUNS, k);
        if (k + RUN <= begin || k >= end) {
          ptx::store_shared(at, Vector<u32, 4>{});
        } else if (k < begin || k + RUN > end) {
#pragma unroll 1
          for (int i = 0; i < RUN; ++i)
            if (k + i < begin || k + i >= end) ptx::store_shared(at + i * SIZE, typename Operand::Element{});
        }
      }
    } else {
      constexpr u32 BYTES = ceil_div(PARTS * Operand::EXTENT, Operand::LINE) * Tile::K * Operand::PITCH;
#pragma unroll
      for (u32 first = 0; first < BYTES; first += 16 * THREADS) {
        const u32 offset = first + 16 * own;
        const int k = offset / Operand::PITCH % Tile::K;
        if (offset < BYTES && (k < begin || k >= end)) ptx::store_shared(tile + offset, Vector<u32, 4>{});
      }
    }
  }

  // All the tile's warps call it, once the stage is full.
  DEVICE void trim(const Ring& ring, int step) const {
    if constexpr (Pipeline::TRIMS_STEPS) {
      const int begin = Scheduling::K_ALIGNMENT > 1 && step == 0 ? head : 0, end = step == count - 1 ? tail : Tile::K;
      if (count == 0 || (begin == 0 && end == Tile::K)) return;
      keep<A, 1>(ring.tiles(), begin, end);
      keep<B, Operands::BS>(ring.tiles(), begin, end);
      ptx::fence_async();
      ptx::sync_named(FIRST_BARRIER + (Pipeline::PINGPONG ? ptx::thread() / WARPGROUP : 0), THREADS);
    }
  }
};
