// The pipeline of the mma and simt mainloops, in which every warp both loads and multiplies.
//
// Copies run STAGES - 1 steps ahead of the math, and fragments one instruction ahead of it.

struct Sums {
  static constexpr int ROWS = A::TILES * C::ROWS, COLUMNS = B::TILES * C::COLUMNS;
  Vector<Accumulator, C::VALUES> tiles[PRODUCTS][A::TILES][B::TILES];

  static constexpr int row(int r) { return r / C::ROWS * A::SPAN + C::row(0, C::value(r % C::ROWS, 0)); }
  static constexpr int column(int c) { return c / C::COLUMNS * B::SPAN + C::column(0, C::value(0, c % C::COLUMNS)); }
  DEVICE Accumulator& at(int p, int r, int c) {
    return tiles[p][r / C::ROWS][c / C::COLUMNS][C::value(r % C::ROWS, c % C::COLUMNS)];
  }
};

struct Mainloop {
  static constexpr u32 WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, WARP_K = TILE_K / WARPS_K;
  // Warps that share rows are numbered together, as the thread map expects.
  const u32 warp_m = ptx::thread() / (WARP * WARPS_K * WARPS_N) % WARPS_M;
  const u32 warp_k = ptx::thread() / (WARP * WARPS_N) % WARPS_K, warp_n = ptx::thread() / WARP % WARPS_N;

  struct Operands {
    Fragments<A> a;
    Fragments<B> b[PRODUCTS];
  };

  DEVICE Operands load(u32 stage, u32 k) const {
    const u32 tiles = ptx::shared_base() + stage * STAGE_BYTES;
    Operands operands;
    operands.a.load(tiles + A::OFFSET, warp_m * WARP_M, warp_k * WARP_K + k);
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p)
      operands.b[p].load(tiles + B::OFFSET, p * TILE_N + warp_n * WARP_N, warp_k * WARP_K + k);
    return operands;
  }

  template <class Total> static DEVICE void promote(const Scales<Total>& scales, Total& total, Total& sums) {
    scales.promote(total, [&](auto promote) {
#pragma unroll
      for (int i = 0; i < PRODUCTS * Sums::ROWS * Sums::COLUMNS; ++i) {
        const int p = i / (Sums::ROWS * Sums::COLUMNS), r = i / Sums::COLUMNS % Sums::ROWS, c = i % Sums::COLUMNS;
        promote(p, r, c, sums.at(p, r, c));
      }
    });
    sums = {};
  }

  // Where one f64 mma ends a loop and the next begins it on the same sums, ptxas 13.0 leaves out the
  // wait between them, and results are wrong now and then. An addition makes it wait.
  //
  // After the simt loop, an addition frees the sums' registers from the order that wide stores need. The compiler can
  // then keep them out of their operands' banks.
  template <class Total> static DEVICE void settle(Total& sums) {
#pragma unroll
    for (int i = 0; i < PRODUCTS * A::TILES * B::TILES; ++i)
      sums.tiles[i / (A::TILES * B::TILES)][i / B::TILES % A::TILES][i % B::TILES] += {};
  }

  DEVICE Sums sum(const Params& params, const Work& work) const {
    const Steps steps(work);
    const StageCopier<THREADS> copier(work);
    auto fill = [&](int step, u32 stage) {
      // Past the last step this only writes zeros. With no branch, copies are scheduled among the math.
      if ((A::ASYNC && B::ASYNC) || step < steps.count)
        copier.copy(params, ptx::shared_base() + stage * STAGE_BYTES, steps.begin(step), steps.length(step));
      ptx::commit_copies();
    };
    auto await_stage = [] {
      ptx::wait_copies<STAGES - 2>();
      ptx::sync_block();
    };

#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) fill(step, step);
    Sums sums = {}, total = {};
    ScaleReader<Sums> scales(work, steps, warp_m * WARP_M + C::row(lane(), 0), warp_n * WARP_N + C::column(lane(), 0));
    await_stage();
    Operands next = load(0, 0);
    u32 reading = 0, writing = STAGES - 1;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step) {
      fill(step + STAGES - 1, writing);
#pragma unroll
      for (u32 k = INSTRUCTION_K; k <= WARP_K; k += INSTRUCTION_K) {
        const Operands current = next;
        if (k == WARP_K) {
          await_stage();
          writing = reading;
          reading = reading + 1 == STAGES ? 0 : reading + 1;
        }
        next = load(reading, k % WARP_K);
#pragma unroll
        for (int p = 0; p < PRODUCTS; ++p) multiply(sums, p, current.a, current.b[p]);
      }
      if constexpr (SAME<Accumulator, double> && PRODUCTS * A::TILES * B::TILES <= 2) settle(sums);
      if constexpr (PROMOTED) promote(scales.take(step), total, sums);
    }
    ptx::wait_copies<0>();
    if constexpr (INSTRUCTION_K == 1) settle(sums);
    return PROMOTED ? total : sums;
  }
};
