// The math warps of the mixed mainloop. Each decodes BANDS bands of 16 rows of every B, a few fragments at a time, and
// multiplies them by all the tile's activations. wgmma runs while the next fragments are decoded.

#include <Multiply>

#include "epilogue/window.cuh"
#include "mainloops/mixed/load.cuh"

struct Accumulators {
  Sums slots[SLOTS];

  DEVICE Window::AccumulatorRuns<2> runs(int band, int row) const {
    Window::AccumulatorRuns<2> runs;
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) {
      const float* own = &slots[p * Pipeline::BANDS + band][row / 2 * 4 + row % 2];
      const float first = own[0] * Decoder::UNSCALE, second = own[2] * Decoder::UNSCALE;
      runs[p] = {Decoder::swaps_rows() ? second : first, Decoder::swaps_rows() ? first : second};
    }
    return runs;
  }
};

DEVICE void sum(Ring& ring, int steps, u32 math_warp, Accumulators& total) {
  constexpr int RUN = 16 * Decoding::FRAGMENTS;
  constexpr bool OVERLAPS_STEPS = Pipeline::WGMMA && !Operands::PROMOTED;
  const u32 slice = Pipeline::SLICES == 1 ? 0 : math_warp / WARPS_N;
  const u32 activations = activations_offset(slice * Decoding::SLICE);
  const Decoder::Place place(math_warp % WARPS_N * Pipeline::BANDS, slice);
  auto band = [](int slot) { return slot / Pipeline::BANDS * (Tile::N / 16) + slot % Pipeline::BANDS; };
  Ring previous;
  Fragments fragments[2];
#pragma unroll 1
  for (int step = 0; step < steps; ++step, previous = ring, ring.advance()) {
    Accumulators own = {};
    Decoder decoders[SLOTS];
    ring.wait_full();
#pragma unroll
    for (int k = 0; k < Decoding::SLICE; k += RUN) {
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot)
        decoders[slot].decode(ring.tiles(), side_of(ring), place, band(slot), k, fragments[k / RUN % 2][slot]);
      multiply(ring.tiles() + activations, k, fragments[k / RUN % 2], (Operands::PROMOTED ? own : total).slots);
      if (OVERLAPS_STEPS && k == 0 && step > 0) previous.release();
    }
    if constexpr (Operands::PROMOTED) {
      finish(own.slots);
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const Floats scales = Decoder::scales(side_of(ring), place, band(slot));
#pragma unroll
        for (int i = 0; i < Tile::M / 2; ++i)
          total.slots[slot][i] = fmaf(own.slots[slot][i], scales[i / 2 % 2], total.slots[slot][i]);
      }
    }
    if constexpr (Pipeline::TMA_LOADS && !Pipeline::WGMMA) ptx::fence_async();
    if constexpr (!OVERLAPS_STEPS) ring.release();
  }
  if constexpr (OVERLAPS_STEPS) {
    finish(total.slots);
    if (steps > 0) previous.release();
  }
}
