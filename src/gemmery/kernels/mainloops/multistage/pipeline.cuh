// The pipeline of the mma and simt mainloops, in which every warp both loads and multiplies.
//
// Copies run STAGES - 1 steps ahead of the math, and fragments one instruction ahead of it.

#include <Block>
#include <Multiply>
#include <Pipeline>
#include <StoreTile>

#include "operands/promote.cuh"
#include "operands/stage.cuh"

struct Accumulators {
  static constexpr int COLUMNS_PER_SCALE = Pipeline::COLUMNS_PER_SCALE;
  static constexpr int ROWS = A::TILES * C::ROWS, COLUMNS = B::TILES * C::COLUMNS, RUN = C::RUN;
  Vector<C::Element, C::VALUES> tiles[Operands::BS][A::TILES][B::TILES];

  static constexpr int row(int r) { return r / C::ROWS * A::SPAN + C::row(0, C::value(r % C::ROWS, 0)); }
  static constexpr int column(int c) { return c / C::COLUMNS * B::SPAN + C::column(0, C::value(0, c % C::COLUMNS)); }
  DEVICE C::Element& at(int p, int r, int c) {
    return tiles[p][r / C::ROWS][c / C::COLUMNS][C::value(r % C::ROWS, c % C::COLUMNS)];
  }
};

struct Mainloop {
  static constexpr u32 WARP_M = Tile::M / Pipeline::WARPS_M, WARP_N = Tile::N / Pipeline::WARPS_N,
                       WARP_K = Tile::K / Pipeline::WARPS_K;
  // Warps that share rows are numbered together, as the thread map expects.
  const u32 warp_m = ptx::thread() / (WARP * Pipeline::WARPS_K * Pipeline::WARPS_N) % Pipeline::WARPS_M;
  const u32 warp_k = ptx::thread() / (WARP * Pipeline::WARPS_N) % Pipeline::WARPS_K,
            warp_n = ptx::thread() / WARP % Pipeline::WARPS_N;

  DEVICE Origin origin() const { return {warp_m, warp_k, C::row(lane(), 0), warp_n * WARP_N + C::column(lane(), 0)}; }

  struct Loaded {
    Fragments<A> a;
    Fragments<B> b[Operands::BS];
  };

  DEVICE Loaded load(u32 stage, u32 k) const {
    const u32 tiles = ptx::shared_base() + stage * Pipeline::STAGE_BYTES;
    Loaded operands;
    operands.a.load(tiles + A::OFFSET, warp_m * WARP_M, warp_k * WARP_K + k);
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p)
      operands.b[p].load(tiles + B::OFFSET, p * Tile::N + warp_n * WARP_N, warp_k * WARP_K + k);
    return operands;
  }

  template <class Total> static DEVICE void promote(const Scales<Total>& scales, Total& total, Total& accumulators) {
    auto each = [&](auto promote) {
#pragma unroll
      for (int i = 0; i < Operands::BS * Accumulators::ROWS * Accumulators::COLUMNS; ++i) {
        const int p = i / (Accumulators::ROWS * Accumulators::COLUMNS),
                  r = i / Accumulators::COLUMNS % Accumulators::ROWS, c = i % Accumulators::COLUMNS;
        promote(p, r, c, accumulators.at(p, r, c));
      }
    };
    if (scales.are_extreme()) scales.template promote<true>(total, each);
    else scales.template promote<false>(total, each);
    accumulators = {};
  }

  // Where one f64 mma ends a loop and the next begins it on the same accumulators, ptxas 13.0 leaves out the
  // wait between them, and results are wrong now and then. An addition makes it wait.
  //
  // After the simt loop, an addition frees the accumulators' registers from the order that wide stores need. The
  // compiler can then keep them out of their operands' banks.
  template <class Total> static DEVICE void settle(Total& accumulators) {
#pragma unroll
    for (int i = 0; i < Operands::BS * A::TILES * B::TILES; ++i)
      accumulators.tiles[i / (A::TILES * B::TILES)][i / B::TILES % A::TILES][i % B::TILES] += {};
  }

  DEVICE Accumulators sum(const Params& params, const Work& work) const {
    const Steps steps(work);
    StageCopier<Block::THREADS> copier(work);
    auto fill = [&](int step, u32 stage, bool always) {
      if (always || step < steps.count)
        copier.copy(params, ptx::shared_base() + stage * Pipeline::STAGE_BYTES, steps.begin(step), steps.length(step));
      ptx::commit_copies();
    };
    auto await_stage = [] {
      ptx::wait_copies<Pipeline::STAGES - 2>();
      ptx::sync_block();
    };

#pragma unroll 1
    for (int step = 0; step < Pipeline::STAGES - 1; ++step) fill(step, step, false);
    Accumulators accumulators = {}, total = {};
    ScaleReader<Accumulators> scales(work, steps, warp_m * WARP_M + C::row(lane(), 0),
                                     warp_n * WARP_N + C::column(lane(), 0));
    await_stage();
    Loaded next = load(0, 0);
    u32 reading = 0, writing = Pipeline::STAGES - 1;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step) {
      // Past the last step this only writes zeros. With no branch, copies are scheduled among the math.
      fill(step + Pipeline::STAGES - 1, writing, A::ASYNC && B::ASYNC);
#pragma unroll
      for (u32 k = Pipeline::INSTRUCTION_K; k <= WARP_K; k += Pipeline::INSTRUCTION_K) {
        const Loaded current = next;
        if (k == WARP_K) {
          await_stage();
          writing = reading;
          reading = reading + 1 == Pipeline::STAGES ? 0 : reading + 1;
        }
        next = load(reading, k % WARP_K);
#pragma unroll
        for (int p = 0; p < Operands::BS; ++p) multiply(accumulators, p, current.a, current.b[p]);
      }
      if constexpr (SAME<C::Element, double> && Operands::BS * A::TILES * B::TILES <= 2) settle(accumulators);
      if constexpr (Operands::PROMOTED) promote(scales.take(step), total, accumulators);
    }
    ptx::wait_copies<0>();
    if constexpr (Pipeline::INSTRUCTION_K == 1) settle(accumulators);
    return Operands::PROMOTED ? total : accumulators;
  }
};
