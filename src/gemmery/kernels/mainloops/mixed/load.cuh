// The load warps of the mixed mainloop. One fetches the activations by TMA, one the weights, and two copy any side
// arrays. All four copy activations that are gathered, and without TMA the weights too.

#include <A>
#include <Decoder>
#include <Scheduler>

#include "mainloops/ring.cuh"
#include "operands/fetch.cuh"

DEVICE u32 side_of(const Ring& ring) {
  return ptx::shared_base() + Pipeline::SIDE_OFFSET + ring.stage * Pipeline::SIDE_BYTES;
}

// A line of `B` holds several rows of weights, padded along K.
struct Lines {
  static constexpr int ROWS = Tile::N / B::EXTENT, PADDING = ROWS > 1 ? 64 : 1;
  int first, end;

  DEVICE Lines(const Work& work) : first(work.n / ROWS), end(ceil_div(work.problem->n, ROWS)) {}
};

template <class Params> DEVICE auto fetcher_of_b(const Params& params, const Work& work) {
  const Lines lines(work);
  return Fetcher<B, Operands::BS, 1>(params.b_maps, work.problem->b, work, lines.first, lines.end - lines.first, 0, 0);
}

// While the previous kernel ends, the first weights can already be on their way from memory.
template <class Params> DEVICE void prefetch_first_steps(const Params& params, u32 load_warp) {
  if constexpr (Pipeline::TMA_LOADS) {
    if (params.problem.k == 0) return;
    if (load_warp == 1 && ptx::elect()) prefetch_maps<A, B>(params);
    Work work;
    if (!Scheduling::KNOWS_FIRST_TILE || params.prefetch == 0 || !Scheduler(params).next(work)) return;
    const Steps steps(work);
    const int count = min_of(steps.count, params.prefetch);
    if (load_warp > 1) Side(params, work).prefetch(steps.begin(0), steps.begin(count));
    else if (ptx::elect()) fetcher_of_b(params, work).prefetch(steps, count);
  }
}

template <class Params> DEVICE void load_tiles(const Params& params, u32 load_warp) {
  Scheduler scheduler(params);
  Ring ring;
  for (Work work = {&params.problem}; scheduler.next(work);) {
    const Steps steps(work);
    const Lines lines(work);
    const Side side(params, work);
    Copier<A, WARPGROUP> activations(work, 0, work.m, work.m_end);
    const int rows = Scheduling::CUTS_ROWS ? Tile::M : work.m_end - work.m;
    const Fetcher<A, 1, 1> a(&params.a_maps, &work.problem->a, work, work.m, rows, 0, 0);
    const auto b = fetcher_of_b(params, work);
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step, ring.advance()) {
      const int k = steps.begin(step), count = steps.length(step);
      ring.wait_empty();
      if (Operands::SIDE_ARRAYS && load_warp >= 2) side.copy(side_of(ring), k);
      if constexpr (Pipeline::THREAD_LOADS) activations.copy(params.numbers, ring.tiles() + A::OFFSET, 0, k, count);
#pragma unroll
      for (int p = 0; !Pipeline::TMA_LOADS && p < Operands::BS; ++p)
        Copier<B, WARPGROUP>(work.problem->b[p], work.batch, lines.first, lines.end)
            .copy(params.numbers, ring.tiles() + B::OFFSET, p, k, ceil_div(count, Lines::PADDING) * Lines::PADDING);
      ring.arrive_after_copies(load_warp);
      ptx::sync_warp();  // One lane arrives for what any has stored.
      if (!ptx::elect()) continue;
      if constexpr (Pipeline::TMA_LOADS) {
        if (load_warp == 1) b.fetch(ring.tiles(), ring.full(), k);
        else if (load_warp == 0 && !A::GATHERED) a.fetch(ring.tiles(), ring.full(), k);
        else ptx::arrive(ring.full());
      } else {
        ptx::arrive(ring.full());
      }
    }
  }
}
