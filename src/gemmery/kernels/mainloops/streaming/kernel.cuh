// The streaming mainloop. A team of lanes takes each tile: part of a warp, a warp, or a block whose warps share K.
//
// Nothing is staged. The L1 cache serves what lanes share, and many resident warps hide each other's waits.

#include <Block>
#include <Multiply>
#include <Scheduler>

#include "epilogue/lane_store.cuh"
#include "mainloops/streaming/deal.cuh"

constexpr u32 WARPS_K = ceil_div(Tile::TEAM, WARP), K_LANES_OF_WARP = Pipeline::K_LANES / WARPS_K;

using Sums = SumsOf<Operands::Accumulator>;

struct Accumulators {
  Sums of_b[Operands::BS];

  template <class Visit> DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < Operands::BS * Sums::ROWS * Sums::COLUMNS; ++i)
      visit(i, of_b[i / (Sums::ROWS * Sums::COLUMNS)].at(i / Sums::COLUMNS % Sums::ROWS, i % Sums::COLUMNS));
  }
};

// A lane's first row in the tile, of A or of B.
template <class Operand> DEVICE u32 first_row() {
  return lane() / Operand::LANE_STRIDE % Operand::LANES * Operand::RUN;
}
DEVICE u32 k_lane() { return lane() / Pipeline::K_LANE_STRIDE % K_LANES_OF_WARP; }
DEVICE u32 k_warp() { return ptx::thread() / WARP % WARPS_K; }

DEVICE Accumulators sum(const Params& params, const Work& work) {
  const Problem& problem = *work.problem;
  const int row = work.m + first_row<A>(), column = work.n + first_row<B>();
  const int k = work.k_begin + (k_warp() * K_LANES_OF_WARP + k_lane()) * Pipeline::K_RUN;
  u64 from[1 + Operands::BS] = {address_of(problem.a, work.batch, row, k)};
#pragma unroll
  for (int p = 0; p < Operands::BS; ++p) from[1 + p] = address_of(problem.b[p], work.batch, column, k);
  SumsOf<Pipeline::Sum> running[Operands::BS] = {};
#pragma unroll 1
  for (int left = work.k_end - work.k_begin; left > 0; left -= Tile::K) {
    const int depth = left - (k - work.k_begin);
    Patch<A> a;
    Patch<B> b[Operands::BS];
    a.load(problem.a, from[0], work.m_end - row, depth, params.numbers);
    from[0] += Tile::K * problem.a.column_stride;
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) {
      b[p].load(problem.b[p], from[1 + p], problem.n - column, depth, params.numbers);
      from[1 + p] += Tile::K * problem.b[p].column_stride;
    }
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) running[p].add_product(a, b[p]);
  }
  Accumulators accumulators;
  accumulators.each([&](int i, Operands::Accumulator& own) {
    own = running[i / (Sums::ROWS * Sums::COLUMNS)].at(i / Sums::COLUMNS % Sums::ROWS, i % Sums::COLUMNS);
  });
  return accumulators;
}

// In a fixed order. The first lane along K, in the team's first warp, ends with the total.
DEVICE void add_across_k(Accumulators& accumulators) {
  using Sum = Operands::Accumulator;
#pragma unroll
  for (u32 distance = 1; distance < Pipeline::SUMMED_LANES; distance *= 2)
    accumulators.each([&](int, Sum& own) { own += from_lane(own, lane() ^ distance * Pipeline::K_LANE_STRIDE); });
  if constexpr (WARPS_K > 1) {
    constexpr u32 HOLDERS = WARP / Pipeline::SUMMED_LANES, STRIDE = Pipeline::K_LANE_STRIDE;
    const u32 holder = lane() % STRIDE + lane() / (STRIDE * Pipeline::SUMMED_LANES) * STRIDE;
    auto place = [&](u32 warp_index, int i) {
      return ptx::shared_base() + ((i * (WARPS_K - 1) + warp_index - 1) * HOLDERS + holder) * u32(sizeof(Sum));
    };
    if (k_warp() > 0 && k_lane() % Pipeline::SUMMED_LANES == 0)
      accumulators.each([&](int i, Sum& own) { ptx::store_shared(place(k_warp(), i), own); });
    ptx::sync_block();
    if (k_warp() == 0) {
#pragma unroll 1
      for (u32 other = 1; other < WARPS_K; ++other)
        accumulators.each([&](int i, Sum& own) { own += ptx::load_shared<Sum>(place(other, i)); });
    }
    ptx::sync_block();
  }
}

template <class Own> DEVICE void store(const Params& params, const Work& work, Own (&sums)[Operands::BS]) {
  const u32 left = lane() % Store::ROW_LANES * Store::THREAD_RUN;
  if constexpr (Pipeline::DEALT_PITCH > 0) {
    Dealt dealt[Operands::BS];
    deal<Patch<A>>(dealt, first_row<A>(), sums);
    store_from_lanes<Dealt>(params, work, Dealt::top(), left, true, dealt);
  } else {
    store_from_lanes<Patch<A>>(params, work, first_row<A>(), left, k_lane() % Pipeline::SUMMED_LANES == 0, sums);
  }
}

KERNEL(Params) {
  ptx::await_previous_kernel();
  Scheduler scheduler(params);
  while (true) {
    Work work = {&params.problem};  // A team with no more work keeps its warp company, with no rows.
    const bool more = scheduler.next(work);
    if (Tile::TEAM < WARP ? !ptx::ballot(more) : !more) break;
    Accumulators accumulators = sum(params, work);
    add_across_k(accumulators);
    if (k_warp() > 0) continue;
    store(params, work, accumulators.of_b);
  }
}
