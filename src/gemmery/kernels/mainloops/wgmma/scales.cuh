// Block scales travel through the ring beside their K step. Two load warps copy them, so that the
// math warps wait for no global memory.
//
// A stage holds one scale for each row of the tile, then one for each SCALE_SPAN columns of each B.

#include "mainloops/ring.cuh"
#include "operands/promote.cuh"

struct RingScales {
  static constexpr int COPIERS = 2 * WARP, OF_B = Tile::N / Pipeline::SCALE_SPAN;

  static DEVICE u32 of_row(const Ring& ring, int row) {
    return ptx::shared_base() + Pipeline::SCALES_OFFSET + ring.stage * Pipeline::SCALE_BYTES + 4 * row;
  }
  static DEVICE u32 of_column(const Ring& ring, int p, int column) {
    return of_row(ring, Tile::M + p * OF_B + column / Pipeline::SCALE_SPAN);
  }

  static DEVICE void copy(const Ring& ring, const Work& work, int k) {
    const int copier = ptx::thread() % COPIERS;
    if constexpr (A::SCALE_GRAIN) {
#pragma unroll
      for (int first = 0; first < Tile::M; first += COPIERS)
        copy_scale<A::Scale>(of_row(ring, first + copier),
                             scale_address<A>(work, 0, work.m + first + copier, work.m_end, k));
    }
    if constexpr (B::SCALE_GRAIN) {
#pragma unroll
      for (int first = 0; first < Operands::BS * OF_B; first += COPIERS) {
        const int p = Operands::BS == 1 ? 0 : (first + copier) / OF_B,
                  column = (first + copier - p * OF_B) * Pipeline::SCALE_SPAN;
        if (first + copier < Operands::BS * OF_B)
          copy_scale<B::Scale>(of_column(ring, p, column),
                               scale_address<B>(work, 1 + p, work.n + column, work.problem->n, k));
      }
    }
    if constexpr (sizeof(A::Scale) < 4 || sizeof(B::Scale) < 4) ptx::sync_warp();  // One lane then arrives for all.
  }

  template <class Accumulators> static DEVICE Scales<Accumulators> read(const Ring& ring, int first_row) {
    Scales<Accumulators> scales;
#pragma unroll
    for (int r = 0; r < Accumulators::ROWS; ++r)
      scales.of_row[r] = A::SCALE_GRAIN ? ptx::load_shared<float>(of_row(ring, first_row + Accumulators::row(r))) : 1;
#pragma unroll
    for (int i = 0; i < Operands::BS * Scales<Accumulators>::GROUPS; ++i) {
      const int p = i / Scales<Accumulators>::GROUPS, g = i % Scales<Accumulators>::GROUPS;
      const int column =
          Accumulators::column(g * Accumulators::COLUMNS_PER_SCALE) + (Pipeline::SCALE_SPAN == 1 ? lane() % 4 * 2 : 0);
      scales.of_column[p][g] = B::SCALE_GRAIN ? ptx::load_shared<float>(of_column(ring, p, column)) : 1;
    }
    return scales;
  }

  // Of a whole warpgroup, whose warps must all give the same answer.
  static DEVICE bool are_extreme(const Ring& ring, int group_row) {
    ScaleRange range;
#pragma unroll
    for (int row = 0; row < 64 * Pipeline::M_BLOCKS; row += WARP)
      range.note(ptx::load_shared<float>(of_row(ring, group_row + row + lane())));
#pragma unroll
    for (int first = 0; first < Operands::BS * OF_B; first += WARP)
      range.note(ptx::load_shared<float>(of_row(ring, Tile::M + min_of<int>(first + lane(), Operands::BS * OF_B - 1))));
    return ptx::ballot(range.is_extreme());
  }
};
