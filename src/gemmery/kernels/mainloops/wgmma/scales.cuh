// Two load warps copy the block scales to shared memory, so that the math warps wait for no global memory. They take
// SCALE_STEPS steps at a time, since row-major scales would else cost a sector each, and look for extreme ones.
//
// A step's slot holds a flag from each of those warps, a scale for each SCALE_SPAN columns of each B, and one for each
// row. There are two slots for each stage of the ring, so a slot outlasts its stage's release by a step.

#include "mainloops/ring.cuh"
#include "operands/promote.cuh"

struct RingScales {
  static constexpr int OF_B = Tile::N / Pipeline::SCALE_SPAN, COLUMNS = 16, ROWS = Pipeline::SCALE_BYTES - 4 * Tile::M;
  // How many columns of a thread lie together, where each has a scale of its own.
  static constexpr int RUN = Pipeline::SCALE_SPAN > 1 ? 1 : Tile::N % 16 ? 2 : 4;
  u32 slot;

  DEVICE RingScales(const Ring& ring, u32 ahead = 0) {
    const u32 index = ring.phase * Pipeline::STAGES + ring.stage + ahead;
    const u32 wrapped = index < 2 * Pipeline::STAGES || ahead == 0 ? index : index - 2 * Pipeline::STAGES;
    slot = ptx::shared_base() + Pipeline::SCALES_OFFSET + wrapped * Pipeline::SCALE_BYTES;
  }

  // The place of a row's scale (0) or a span's (1), from the first. Each bit of `i` moves it by itself, and what one
  // math thread reads lies together.
  template <int SIDE> static constexpr u32 place(u32 i) {
    if constexpr (SIDE == 0) return 4 * (i / 16 * 16 + i % 8 * 2 + i / 8 % 2);
    else return 4 * (RUN < 4 ? i : i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2);
  }
  DEVICE u32 of_row(u32 row) const { return slot + ROWS + place<0>(row); }
  DEVICE u32 of_span(int p, u32 span) const { return slot + COLUMNS + 4 * p * OF_B + place<1>(span); }

  DEVICE bool are_extreme() const {
    const auto flags = ptx::load_shared<Vector<u32, 2>>(slot);
    return flags[0] | flags[1];
  }

  template <class Accumulators> DEVICE void read_rows(Scales<Accumulators>& scales, u32 warp_row) const {
#pragma unroll
    for (int r = 0; r < Accumulators::ROWS; r += 2) {
      Vector<float, 2> pair = {1, 1};
      if constexpr (A::SCALE_GRAIN)
        pair = ptx::load_shared<Vector<float, 2>>(of_row(Accumulators::row(r)) + 4 * warp_row + lane() / 4 * 8);
      scales.of_row[r] = pair[0], scales.of_row[r + 1] = pair[1];
    }
  }

  template <class Accumulators> DEVICE void read_columns(Scales<Accumulators>& scales) const {
    constexpr int GROUPS = Scales<Accumulators>::GROUPS;
#pragma unroll
    for (int i = 0; i < Operands::BS * GROUPS; i += RUN) {
      const u32 span = Accumulators::column(i % GROUPS * Accumulators::COLUMNS_PER_SCALE) / Pipeline::SCALE_SPAN;
      Vector<float, RUN> run;
      if constexpr (B::SCALE_GRAIN)
        run = ptx::load_shared<Vector<float, RUN>>(of_span(i / GROUPS, span) + (RUN > 1) * (lane() % 4 * 4 * RUN));
#pragma unroll
      for (int j = 0; j < RUN; ++j) scales.of_column[i / GROUPS][i % GROUPS + j] = B::SCALE_GRAIN ? run[j] : 1;
    }
  }
};

// One load thread's share of some steps' scales of A (0) or of a B (1). A lone warp issues slowly, so each copy has a
// constant place and a running address.
template <class Operand, int SIDE> struct ScaleShare {
  static constexpr int STEPS = Pipeline::SCALE_STEPS, ACROSS = 2 * WARP / STEPS,
                       GRAIN = max_of(Operand::SCALE_GRAIN, 1);
  static constexpr int COUNT = SIDE ? RingScales::OF_B : Tile::M, SPAN = SIDE ? Pipeline::SCALE_SPAN : 1;
  const Matrix& scales;
  u32 ahead, own, first_place;

  // Neighbouring lanes take neighbours in memory.
  DEVICE ScaleShare(const Ring& ring, const Work& work, int p)
      : scales(work.problem->arrays[Epilogue::ARRAYS + SIDE + p]) {
    const bool along_k = scales.row_stride != sizeof(typename Operand::Scale);
    const u32 copier = ptx::thread() % (2 * WARP);
    ahead = along_k ? copier % STEPS : copier / ACROSS, own = along_k ? copier / STEPS : copier % ACROSS;
    first_place = SIDE ? RingScales(ring, ahead).of_span(p, own) : RingScales(ring, ahead).of_row(own);
  }

  template <class Visit> DEVICE void each(int steps_left, Visit visit) const {
    if (!Operand::SCALE_GRAIN || int(ahead) >= steps_left) return;
#pragma unroll
    for (int i = 0; i < COUNT; i += ACROSS)
      if (i + ACROSS <= COUNT || own + i < COUNT) visit(first_place + RingScales::place<SIDE>(i), i * SPAN);
  }

  // Those past the edge are zeros.
  DEVICE void copy(const Work& work, int k, int steps_left) const {
    const int first = (SIDE ? work.n : work.m) + own * SPAN, left = (SIDE ? work.problem->n : work.m_end) - first;
    u64 from = address_of(scales, work.batch, GRAIN == 1 ? first : 0, u32(k) / Operands::SCALE_BLOCK);
    each(steps_left, [&](u32 to, int down) {
      copy_scale<typename Operand::Scale>(to, GRAIN == 1 ? from : from + u32(first + down) / GRAIN * scales.row_stride,
                                          down < left);
      if constexpr (GRAIN == 1) from += ACROSS * scales.row_stride;
    });
  }
};

// From `step` on. They have landed on return, which takes no longer than that step's tiles do.
DEVICE void copy_scales(const Ring& ring, const Work& work, const Steps& steps, int step, u32 copy_warp) {
  const int left = steps.count - step;
  auto shares = [&](auto visit) {
    visit(ScaleShare<A, 0>(ring, work, 0));
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) visit(ScaleShare<B, 1>(ring, work, p));
  };
  shares([&](const auto& share) { share.copy(work, steps.begin(step + share.ahead), left); });
  ptx::commit_copies();
  ptx::wait_copies<0>();
  if constexpr (BOTH_SCALED) {
    ScaleRange range;
    shares([&](const auto& share) { share.each(left, [&](u32 at, int) { range.note(ptx::load_shared<float>(at)); }); });
    const u32 extreme = ptx::ballot(range.is_extreme());
    if (int(lane()) < min_of(Pipeline::SCALE_STEPS, left))
      ptx::store_shared(RingScales(ring, lane()).slot + 4 * copy_warp, extreme);
  }
  ptx::sync_warp();  // One lane then arrives for all.
}
