// Scales an operand's rows, rounds them to integers, and writes their residues as planes of int8, padded with zeros.
//
// A complex x + iy has two planes for each modulus, those of x + jy and of x - jy, where j is a root of -1.
// An integer's residue is that of the dot product of its bytes with the residues of the powers of 256.

#include <Own>

#include "../algorithms/induced/runs.cuh"

using Words = Vector<u32, Own::WORDS>;

// With its sign bit flipped, so that its bytes are unsigned.
DEVICE Words biased_integer(Real scaled) {
  if constexpr (Own::WORDS == 2) return bit_cast<Words>(llrint(scaled) ^ 1ull << 63);
  else return {u32(int(rint(scaled))) ^ 1u << 31};
}

// Less than 2^19, and congruent to a real part, or to j times an imaginary one.
DEVICE u32 folded(const Words& integer, int modulus, int part) {
  const int row = modulus * Runs::PARTS + part;
  u32 sum = Own::unbias(row);
#pragma unroll
  for (int i = 0; i < Own::WORDS; ++i) sum = __dp4a(integer[i], Own::weights(row * Own::WORDS + i), sum);
  return sum;
}

// Its low byte is the residue that is nearest to 0. The quotient is exact for values under 2^21.
DEVICE u32 nearest_residue(u32 value, int modulus) {
  return value - u32((u64(value) * Own::reciprocal(modulus) + (1u << 31)) >> 32) * Own::modulus(modulus);
}

KERNEL(Params) {
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const int row = work.m + own_row(), k = work.n * params.span + own_k();
  ptx::await_previous_kernel();
  if (row >= params.rows || k >= problem.n) return;

  const Run run = read_run(params, work.batch, row, k);
  const Real scale = scale_of(problem, work.batch, row);
  Words integers[Runs::LENGTH][Runs::PARTS];
#pragma unroll
  for (int i = 0; i < Runs::LENGTH * Runs::PARTS; ++i)
    integers[i / Runs::PARTS][i % Runs::PARTS] = biased_integer(run[i / Runs::PARTS][i % Runs::PARTS] * scale);

  u64 target = address_of(problem.b[0], work.batch, row, k);
#pragma unroll
  for (int modulus = 0; modulus < Own::COUNT; ++modulus) {
    u32 residues[Runs::PARTS][Runs::LENGTH];
#pragma unroll
    for (int i = 0; i < Runs::LENGTH; ++i) {
      const u32 real = folded(integers[i][0], modulus, 0);
      const u32 imaginary = Runs::PARTS == 2 ? folded(integers[i][Runs::PARTS - 1], modulus, 1) : 0;
      residues[0][i] = nearest_residue(real + imaginary, modulus);
      if constexpr (Runs::PARTS == 2)
        residues[Runs::PARTS - 1][i] = nearest_residue(real - imaginary + (Own::modulus(modulus) << 12), modulus);
    }
#pragma unroll
    for (const auto& own : residues) {
      Vector<u32, Runs::LENGTH / 4> bytes;
#pragma unroll
      for (int i = 0; i < Runs::LENGTH; i += 4)
        bytes[i / 4] = ptx::pick_halves(ptx::low_bytes(own[i], own[i + 1]), ptx::low_bytes(own[i + 2], own[i + 3]), 0);
      ptx::store_global(target, bytes);
      target += params.plane_stride;
    }
  }
}
