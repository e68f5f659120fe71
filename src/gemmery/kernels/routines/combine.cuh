// Each token gathers its own rows and adds them in order, with one rounding. A scatter would need atomics.
// A thread takes one run of a token's columns.

#include <Block>
#include <Combining>
#include <Params>

KERNEL(Params) {
  constexpr u32 IN_FLIGHT = 8;
  using Run = Vector<Combining::Element, Combining::VECTOR>;
  const u32 token = ptx::block() / params.blocks_per_token;
  const u32 run = ptx::block() % params.blocks_per_token * Block::THREADS + ptx::thread();
  auto at = [&](u64 matrix, u32 row) { return matrix + (u64(row) * params.runs + run) * sizeof(Run); };
  ptx::await_previous_kernel();
  if (run >= params.runs) return;

  Vector<Combining::Sum, Combining::VECTOR> sums = {};
#pragma unroll 1
  for (u32 first = 0; first < params.choices; first += IN_FLIGHT) {
    u32 places[IN_FLIGHT] = {};
    Bits<Run> rows[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i)
      if (first + i < params.choices)
        places[i] = ptx::load_global<u32>(params.places + 4 * (u64(token) * params.choices + first + i));
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i)
      if (first + i < params.choices) rows[i] = ptx::load_global<Bits<Run>>(at(params.rows, places[i]));
#pragma unroll
    for (const auto& row : rows) sums += convert_all<Combining::Sum>(bit_cast<Run>(row));
  }
  ptx::store_global(at(params.out, token), convert_all<Combining::Element>(sums));
}
