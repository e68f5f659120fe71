// Rebuilds each element of a product from its residues, by the Chinese remainder theorem, and runs the epilogue.
//
// The residues of accumulator p lie in planes from `problem.b[p]` on. The integer is the sum of each residue times its
// weight, less the nearest multiple of the moduli's product. Doubles hold that exactly, in limbs, until it is rounded.

#include <Block>
#include <Own>
#include <Sink>

#include "schedulers/order.cuh"

using Limbs = Vector<double, Own::LIMBS>;
constexpr double LIMB = double(1ull << Own::LIMB_BITS);

// Quicker than a conversion.
DEVICE double widened(u32 value) { return bit_cast<double>(0x4330000000000000ull | value) - 0x1p52; }

DEVICE double rounded(Limbs limbs) {
  constexpr int TOP = Own::LIMBS - 1;
  const double quotient = rint(fma(limbs[TOP], Own::reciprocal(TOP), limbs[TOP - 1] * Own::reciprocal(TOP - 1)));
#pragma unroll
  for (int i = 0; i <= TOP; ++i) limbs[i] = fma(-quotient, Own::product(i), limbs[i]);
  if constexpr (TOP == 2) {  // With this carry, an integer that a double can hold comes out exactly.
    const double carry = rint(limbs[0] / LIMB);
    limbs[0] = fma(-carry, LIMB, limbs[0]);
    limbs[1] = fma(limbs[TOP], LIMB, limbs[1] + carry);
  }
  return fma(limbs[1], LIMB, limbs[0]);
}

KERNEL(Params) {
  static_assert(Tile::N == 4, "a thread's residues are one word of each plane");
  const u32 tile = ptx::block() * Block::THREADS + ptx::thread();
  const Work work = batched_tile(&params.problem, params.grid, tile);
  const Window window(params, work);
  ptx::await_previous_kernel();
  if (tile >= params.grid.tiles || (Sink::TRANSPOSES && work.n > work.m)) return;

  Window::AccumulatorRuns<Tile::N> accumulators;
#pragma unroll
  for (int p = 0; p < Operands::BS; p += Own::PARTS) {
    const u64 first = address_of(params.problem.b[p], work.batch, work.m, work.n);
    u32 words[Own::COUNT * Own::PARTS];
#pragma unroll
    for (int plane = 0; plane < Own::COUNT * Own::PARTS; ++plane)
      words[plane] = ptx::load_global<u32>(first + plane * params.plane_stride);
    Limbs sums[Own::PARTS][Tile::N] = {};
#pragma unroll
    for (int i = 0; i < Own::COUNT * Own::PARTS * Tile::N; ++i) {
      const int modulus = i / (Own::PARTS * Tile::N), part = i / Tile::N % Own::PARTS, column = i % Tile::N;
      const u32 u = words[modulus * Own::PARTS] >> 8 * column & 255,
                v = words[(modulus + 1) * Own::PARTS - 1] >> 8 * column & 255;
      const double residue = widened(Own::PARTS == 1 ? u : part ? u + Own::modulus(modulus) - v : u + v);
      Limbs& sum = sums[part][column];
#pragma unroll
      for (int limb = 0; limb < Own::LIMBS; ++limb)
        sum[limb] = fma(residue, Own::weight((part * Own::COUNT + modulus) * Own::LIMBS + limb), sum[limb]);
    }
#pragma unroll
    for (int i = 0; i < Own::PARTS * Tile::N; ++i)
      accumulators[p + i / Tile::N][i % Tile::N] = Operands::Accumulator(rounded(sums[i / Tile::N][i % Tile::N]));
  }
  Sink sink(work);
  window.apply_and_store<Tile::N>(sink, 0, 0, accumulators);
}
