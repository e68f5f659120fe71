// The math warps of the wgmma mainloop. A warpgroup sums M_BLOCKS blocks of 64 rows by the tile's
// whole width, straight from shared memory. Several Bs lie side by side, and act as one wider B.

#include <C>

#include "mainloops/descriptor.cuh"
#include "mainloops/wgmma/edges.cuh"
#include "mainloops/wgmma/scales.cuh"

struct Accumulators {
  static constexpr int COLUMNS_PER_SCALE = Pipeline::COLUMNS_PER_SCALE;
  static constexpr int ROWS = 2 * Pipeline::M_BLOCKS, COLUMNS = Tile::N / 4;
  // A block is what one instruction sums. The widest promoted tiles take two side by side.
  static constexpr int ACROSS = Pipeline::N_BLOCKS, BLOCKS = Pipeline::M_BLOCKS * ACROSS;
  static constexpr int BLOCK_COLUMNS = Operands::BS * Tile::N / ACROSS, VALUES = BLOCK_COLUMNS / 2;
  using Block = C::Element[VALUES];
  Block blocks[BLOCKS];

  static constexpr int row(int r) { return r / 2 * 64 + C::row(0, C::value(r % 2, 0)); }
  static constexpr int column(int c) { return c / 2 * 8 + C::column(0, C::value(0, c % 2)); }
  static constexpr int index(int p, int r, int c) {
    return p * Tile::N / 2 + c / 2 * C::VALUES + C::value(r % 2, c % 2);
  }
  DEVICE C::Element& at(int p, int r, int c) {
    return blocks[r / 2 * ACROSS + index(p, r, c) / VALUES][index(p, r, c) % VALUES];
  }
};

struct Mainloop {
  Ring ring;
  u32 group_row;  // The warpgroup's first row in the tile.
  u32 warp_row;   // The first of this warp's 16 rows in the first block.

  DEVICE Mainloop(u32 math_warp)
      : group_row(math_warp % Pipeline::TILE_WARPS / 4 * Pipeline::M_BLOCKS * 64),
        warp_row(group_row + math_warp % 4 * 16) {}

  // wgmma cannot transpose tf32, so a column-major A goes through registers. A thread's four values are those at
  // (lane / 4, lane % 4), 8 rows further down, and 4 further along K. Odd lanes start with the latter, on other banks.
  using Fragments = Vector<Vector<u32, 4>, Tile::K / Pipeline::INSTRUCTION_K>[Pipeline::M_BLOCKS];
  DEVICE void load(Fragments& fragments) const {
    const u32 odd = lane() % 2;
#pragma unroll
    for (int i = 0; Pipeline::A_IN_REGISTERS && i < Pipeline::M_BLOCKS * Tile::K / 4; ++i) {
      const int block = i / (Tile::K / 4), k = i % (Tile::K / 4) / 2, half = i % 2;
      auto value = [&](u32 further) {
        const u32 offset = tile_offset<A>(warp_row + half * 8 + lane() / 4, lane() % 4 + 4 * further);
        return ptx::load_shared<u32>(ring.tiles() + A::OFFSET + offset + tile_offset<A>(block * 64, 8 * k));
      };
      const u32 first = value(odd), second = value(odd ^ 1);
      ptx::pin(fragments[block][k][half] = odd ? second : first);
      ptx::pin(fragments[block][k][half + 2] = odd ? first : second);
    }
  }

  template <class Block>
  DEVICE void multiply(Block& accumulators, const Fragments& a, int block, bool accumulate) const {
    const int down = block / Accumulators::ACROSS, left = block % Accumulators::ACROSS * Accumulators::BLOCK_COLUMNS;
#pragma unroll
    for (int k = 0; k < Tile::K; k += Pipeline::INSTRUCTION_K) {
      const u64 b = describe<B>(ring.tiles(), left, k);
      if constexpr (Pipeline::A_IN_REGISTERS)
        ptx::wgmma(accumulators, a[down][k / Pipeline::INSTRUCTION_K], b, accumulate || k > 0);
      else ptx::wgmma(accumulators, describe<A>(ring.tiles(), group_row + down * 64, k), b, accumulate || k > 0);
    }
  }

  static DEVICE void pin(Accumulators::Block& accumulators) {
#pragma unroll
    for (C::Element& sum : accumulators) ptx::pin(sum);
  }

  // Keeps one step in flight: a stage is released once the next one has been issued. Registers that hold A
  // allow none, and the other warpgroup fills the gap.
  template <class Issued>
  DEVICE void sum_directly(const Edges& edges, int count, Accumulators& accumulators, Issued issued) {
    Ring previous;
    Fragments a;
    int step = 0;
#pragma unroll 1
    do {
      ring.wait_full();
      edges.trim(ring, step);
      load(a);
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < Accumulators::BLOCKS; ++block)
        multiply(accumulators.blocks[block], a, block, step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<!Pipeline::A_IN_REGISTERS>();
      if (Pipeline::A_IN_REGISTERS) ring.release();
      else if (step > 0) previous.release();
      previous = ring;
      ring.advance();
    } while (++step < count);
    issued();
    ptx::wgmma_wait<0>();
    if (!Pipeline::A_IN_REGISTERS) previous.release();
#pragma unroll
    for (Accumulators::Block& block : accumulators.blocks) pin(block);
  }

  // While this warpgroup promotes, the other one has the tensor cores.
  //
  // A branch between a wgmma's end and its promotion measured 12% slower. So unless it is EXTREME, this stops at the
  // first step with extreme scales, and returns that step. Its stage is still there.
  template <bool EXTREME, class Total> DEVICE int sum_promoted(const Edges& edges, int first, Total& total) {
    constexpr bool HOLDS_COLUMNS = Pipeline::HOLDS_COLUMNS && !EXTREME;
#pragma unroll 1
    for (int step = first; step < edges.count; ++step, ring.advance()) {
      Scales<Total> scales;
      Fragments a;
      const RingScales source(ring);
      ring.wait_full();
      if (!EXTREME || step > first) edges.trim(ring, step);
      load(a);
      const bool extreme = BOTH_SCALED && source.are_extreme();
      source.read_rows(scales, warp_row);
      if constexpr (HOLDS_COLUMNS) source.read_columns(scales);
      Accumulators::Block accumulators;
      auto issue = [&](int block) {
        ptx::wgmma_fence();
        multiply(accumulators, a, block, false);
        ptx::wgmma_commit();
      };
      issue(0);
      if (!EXTREME && extreme) {
        ptx::wgmma_wait<0>();
        pin(accumulators);
        return step;
      }
      // NVRTC 12.6 would not unroll so long a loop.
      static_for<Accumulators::BLOCKS>([&](auto index) {
        constexpr int BLOCK = decltype(index)::VALUE;
        if constexpr (BLOCK > 0) issue(BLOCK);
        ptx::wgmma_wait<0>();
        pin(accumulators);
        if constexpr (BLOCK == Accumulators::BLOCKS - 1) ring.release();
        if constexpr (!HOLDS_COLUMNS) source.read_columns(scales);
        scales.template promote<EXTREME>(total, [&](auto promote) {
#pragma unroll
          for (int own = 0; own < Accumulators::VALUES; ++own) {
            const int i = BLOCK % Accumulators::ACROSS * Accumulators::VALUES + own,
                      p = i / (2 * Accumulators::COLUMNS);
            const int r = BLOCK / Accumulators::ACROSS * 2 + i % 2, c = i / 2 % Accumulators::COLUMNS;
            promote(p, r, c, accumulators[Accumulators::index(p, r, c) % Accumulators::VALUES]);
          }
        });
      });
    }
    return edges.count;
  }

  DEVICE void pass_over(int stages) {
#pragma unroll 1
    for (int left = stages; left > 0; --left, ring.advance()) {
      ptx::wait(ring.full(), ring.phase);
      ptx::sync_warp();  // No lane may still be waiting when the stage is filled again.
      ring.release();
    }
  }

  // Calls `issued` as soon as the tile needs the tensor cores for nothing new.
  template <class Issued>
  DEVICE void sum(const Params& params, const Work& work, Accumulators& accumulators, Issued issued) {
    const Steps steps(work);
    const Edges edges(steps);
    if constexpr (!Operands::PROMOTED) {
      sum_directly(edges, steps.count, accumulators, issued);
    } else if constexpr (Pipeline::PROMOTED_STEPS > 1) {
      accumulators = {};
#pragma unroll 1
      for (int left = max_of(steps.count, 1); left > 0; left -= Pipeline::PROMOTED_STEPS) {
        Accumulators part;
        if constexpr (ptx::NEEDS_DEFINED_ACCUMULATORS) part = {};
        sum_directly(edges, min_of(left, Pipeline::PROMOTED_STEPS), part, [] {});
#pragma unroll
        for (int i = 0; i < Accumulators::VALUES; ++i) accumulators.blocks[0][i] += part.blocks[0][i];
      }
      issued();
    } else {
      // Unless it must be scaled, the first step can start the total. So can products that are known to be small.
      const int direct =
          Operands::BLOCK_SCALED ? 0 : max_of(min_of((params.promote_from - work.k_begin) / Tile::K, steps.count), 1);
      if constexpr (Operands::BLOCK_SCALED) accumulators = {};
      else sum_directly(edges, direct, accumulators, [] {});
      const int stopped = sum_promoted<false>(edges, direct, accumulators);
      if constexpr (BOTH_SCALED) sum_promoted<true>(edges, stopped, accumulators);
      issued();
    }
  }
};
