// Decodes 4-bit weights into a plain matrix, for a product that the mixed mainloop does not take. It decodes as that
// one does, so both see the same weights. A block takes one band by Tile::N columns, and each warp 64 of those.
//
// The codes are `problem.a`, and the target is `problem.b[0]`, of m by n. Any order is `problem.arrays[0]`.

#include <Block>

#include "operands/decoders/words.cuh"

KERNEL(Params) {
  constexpr int GROUPS = 64 / Decoding::GRAIN;
  constexpr u32 PITCH = 2 * Tile::N + 16, ACROSS = Tile::N / 8;
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const u32 within = warp() * 64, row = lane() / 4 * 2;
  const u64 band = address_of(problem.a, work.batch, work.m / 16, 0);
  ptx::await_previous_kernel();

  if (const int k = work.n + within; k < problem.n) {
    const auto words = load<Vector<u32, 4>>(band + 8 * u64(k) + 16 * lane());
    Group groups[GROUPS];
#pragma unroll
    for (int i = 0; i < GROUPS; ++i) {
      const u32 column = min_of(k + i * Decoding::GRAIN, problem.n - 1);
      groups[i] = {band + params.records.offset + record_offset(params.records, column), row};
    }
    Fragment fragments[4];
    decode_words(words.at, groups, fragments);
    const u32 first = ptx::shared_base() + row * PITCH + 2 * within + lane() % 4 * 4;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 pair = fragments[i / 4][i % 4];
      ptx::store_shared(first + i % 2 * PITCH + i / 2 * 16,
                        Group::UNSCALE == 1 ? pair : times(pair, pair_of({Group::UNSCALE, Group::UNSCALE})));
    }
  }
  ptx::sync_block();

#pragma unroll
  for (u32 first = 0; first < 16 * ACROSS; first += Block::THREADS) {
    const int down = (first + ptx::thread()) / ACROSS, along = (first + ptx::thread()) % ACROSS * 8;
    if (work.m + down >= problem.m || work.n + along >= problem.n) continue;  // A run may end in its line's padding.
    const auto run = load<Vector<Half, 8>>(ptx::shared_base() + down * PITCH + 2 * along);
    const u64 line = address_of(problem.b[0], work.batch, work.m + down, 0);
    if constexpr (!Decoding::ORDERED) {
      ptx::store_global(line + 2 * u64(work.n + along), run);
    } else {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (work.n + along + e >= problem.n) break;
        const u64 place = load<Decoding::Index>(address_of(problem.arrays[0], work.batch, 0, work.n + along + e));
        if (place < u64(problem.n)) ptx::store_global(line + 2 * place, run[e]);
      }
    }
  }
}
