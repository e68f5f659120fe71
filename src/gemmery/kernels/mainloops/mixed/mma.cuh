// Multiplies decoded weights by mma.sync. With few rows it is the quicker instruction, and older GPUs have no other.

#include <A>

#include "mainloops/mixed/slots.cuh"
#include "operands/copy.cuh"

// Of the line that this lane names to ldmatrix, in a stage.
DEVICE u32 activations_offset(u32 k) { return kept(A::OFFSET + tile_offset<A>(lane() % 8, k + lane() / 8 * 8)); }

DEVICE void multiply(u32 origin, int k, const Fragments& fragments, Sums (&slots)[SLOTS]) {
  using Activations = Vector<Vector<u32, 2>, 2>;  // 8 rows by 32 of K.
#pragma unroll
  for (int first = 0; first < Decoding::FRAGMENTS; first += 2)
#pragma unroll
    for (int row = 0; row < Tile::M; row += 8) {
      const u32 line = moved<A>(origin, row, k + 16 * first);
      const auto activations = bit_cast<Activations>(ptx::load_matrices<4, false>(line));
#pragma unroll
      for (int i = 0; i < 2 * SLOTS; ++i) {
        float* own = &slots[i % SLOTS][row / 2];
        Vector<float, 4> sums = {own[0], own[1], own[2], own[3]};
        ptx::mma(sums, fragments[i % SLOTS][first + i / SLOTS], activations[i / SLOTS]);
#pragma unroll
        for (int e = 0; e < 4; ++e) own[e] = sums[e];
      }
    }
}

DEVICE void finish(Sums (&)[SLOTS]) {}
