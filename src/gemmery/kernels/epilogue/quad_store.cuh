// Stores mma.sync's accumulators from the registers that hold them. In f64, the four lanes that share a row hold 64
// adjacent bytes of it, so a pass through shared memory would gain nothing.

#include "epilogue/lane_store.cuh"
#include "epilogue/origin.cuh"

template <class Accumulators> struct SumsOfB {
  static constexpr int ROWS = Accumulators::ROWS, COLUMNS = Accumulators::COLUMNS;
  Accumulators* all;
  int p;

  DEVICE auto& at(int r, int c) { return all->at(p, r, c); }
};

template <class Accumulators>
DEVICE void store_tile(const Params& params, const Work& work, const Origin& origin, Accumulators& accumulators) {
  SumsOfB<Accumulators> sums[Operands::BS];
#pragma unroll
  for (int p = 0; p < Operands::BS; ++p) sums[p] = {&accumulators, p};
  store_from_lanes<Accumulators>(params, work, origin.group * Store::WARP_ROWS + origin.row, origin.column, true, sums);
  ptx::sync_block();  // The next tile's copies must not pass another warp's last reads.
}
