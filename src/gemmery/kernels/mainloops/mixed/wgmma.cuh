// Multiplies decoded weights by wgmma, which reads the activations from shared memory.

#include <A>

#include "mainloops/descriptor.cuh"
#include "mainloops/mixed/slots.cuh"

DEVICE u32 activations_offset(u32 k) { return tile_offset<A>(0, k); }

// Returns once the call before it has done with its fragments.
DEVICE void multiply(u32 origin, int k, Fragments& fragments, Sums (&slots)[SLOTS]) {
#pragma unroll
  for (int i = 0; i < SLOTS * Decoding::FRAGMENTS * 4; ++i) ptx::pin(fragments[i / 4 % SLOTS][i / 4 / SLOTS][i % 4]);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < SLOTS * Decoding::FRAGMENTS; ++i) {
    const int along = k + i / SLOTS * 16;
    ptx::wgmma(slots[i % SLOTS], fragments[i % SLOTS][i / SLOTS], describe<A>(origin, 0, along),
               !Operands::PROMOTED || along > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

DEVICE void finish(Sums (&slots)[SLOTS]) {
  ptx::wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < SLOTS * Tile::M / 2; ++i) ptx::pin(slots[i % SLOTS][i / SLOTS]);
}
