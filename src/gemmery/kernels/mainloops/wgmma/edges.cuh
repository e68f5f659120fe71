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
    constexpr int SIZE = sizeof(typename Operand::Element), ACROSS = Operand::PITCH / 16;
    const u32 own = ptx::thread() % THREADS, tile = tiles + Operand::OFFSET;
    if constexpr (Operand::K_MAJOR) {
#pragma unroll 1
      for (int k = own % ACROSS * 16 / SIZE; k < Tile::K; k += Operand::LINE) {
        if (k >= begin && k + 16 / SIZE <= end) continue;
        auto from = [&](int edge, int word) { return u32(~0ull << 8 * min_of(max_of((edge - k) * SIZE - 4 * word, 0), 4)); };
#pragma unroll 4
        for (u32 line = own / ACROSS; line < PARTS * Operand::EXTENT; line += THREADS / ACROSS) {
          const u32 at = tile + tile_offset<Operand>(line, k);
          auto words = ptx::load_shared<Vector<u32, 4>>(at);
#pragma unroll
          for (int word = 0; word < 4; ++word) words[word] &= from(begin, word) & ~from(end, word);
          ptx::store_shared(at, words);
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
