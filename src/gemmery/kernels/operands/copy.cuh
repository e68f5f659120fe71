// Copies one K step of an operand from global to shared memory with ordinary threads.
//
// It takes any strides and alignment, gathers, converts and maps elements on the way, and writes zeros
// outside the bounds. `Operand` is a generated struct: see copy.py. An operand's matrix
// has a row for each M or N, and a column for each K. A run of VECTOR elements is all inside the
// bounds or all outside.

#include "operands/gather.cuh"

// The place of element (mn, k) in an operand's tile. A tile is a run of chunks, each LINES lines of
// LINE elements. The swizzle is TMA's: it spreads a column of lines over all banks.
template <class Operand> DEVICE u32 tile_offset(u32 mn, u32 k) {
  const u32 line = Operand::K_MAJOR ? mn : k, along = Operand::K_MAJOR ? k : mn;
  const u32 swizzle = line * Operand::PITCH / 128 % Operand::SWIZZLE_PERIOD * Operand::SWIZZLE_UNIT;
  const u32 within = along % Operand::LINE * u32(sizeof(typename Operand::Element));
  return (along / Operand::LINE * Operand::LINES + line) * Operand::PITCH + (within ^ swizzle);
}

// A thread's addresses in a tile, by their distance from its first element.
//
// Padded lines are whole, so those addresses differ by constants. The compiler would keep each in a register.
template <class Operand> struct Places {
  static constexpr bool PADDED = Operand::PITCH > Operand::LINE * sizeof(typename Operand::Element);
  u32 tile, mn, k, first;

  DEVICE Places(u32 tile, u32 mn, u32 k) : tile(tile), mn(mn), k(k), first(tile + tile_offset<Operand>(mn, k)) {}
  DEVICE u32 at(u32 down, u32 along) const {
    if constexpr (PADDED) return first + tile_offset<Operand>(down, along);
    else return tile + tile_offset<Operand>(mn + down, k + along);
  }
};

// An address in a K-major tile, moved down by a multiple of 8 lines and along by `k`, whose bits its own K must lack.
// The tile starts the swizzle anew, so a move along the line is one exclusive or.
template <class Operand> DEVICE u32 moved(u32 address, u32 down, u32 k) {
  const u32 bytes = k % Operand::LINE * sizeof(typename Operand::Element);
  return (address ^ (bytes & ~15u)) + bytes % 16 + tile_offset<Operand>(down, k / Operand::LINE * Operand::LINE);
}

template <class Operand, int COPIERS> struct Copier {
  using Source = typename Operand::Source;
  using Element = typename Operand::Element;
  // "Inner" is the axis along which the source is contiguous. LANES threads stand side by side on it.
  static constexpr bool INNER_IS_K = Operand::SOURCE_K_MAJOR;
  static constexpr int VECTOR = Operand::VECTOR, LANES = Operand::LANES, PASS = COPIERS / LANES;
  static constexpr int INNER = INNER_IS_K ? Tile::K : Operand::EXTENT, OUTER = INNER_IS_K ? Operand::EXTENT : Tile::K;
  static constexpr int ACROSS = INNER / (VECTOR * LANES), ACCESSES = ACROSS * ceil_div(OUTER, PASS);
  static constexpr int IN_FLIGHT = min_of<int>(
      16, (sizeof(Source) > 2 ? 32 : 128) / (sizeof(Source) * VECTOR));  // Plain loads before the first is used.
  static constexpr bool PICKS_INNER = Operand::GATHERED && Operand::GATHERS_K == INNER_IS_K,
                        PICKS_OUTER = Operand::GATHERED && !PICKS_INNER;
  using Run = Vector<Source, VECTOR>;
  using OwnPicks = Picks<Operand, PICKS_INNER ? ACROSS : ACCESSES / ACROSS, PICKS_INNER ? LANES : PASS>;

  u64 address;
  i64 inner_stride, outer_stride;
  int inner, outer, mn_count;
  OwnPicks picks;
  i64 pick_stride;

  Copier() = default;
  DEVICE Copier(const Matrix& matrix, const Batch& batch, int mn, int mn_end) {
    const i64 along = INNER_IS_K ? matrix.column_stride : matrix.row_stride;
    inner_stride = Operand::CONTIGUOUS ? sizeof(Source) : along;
    outer_stride = INNER_IS_K ? matrix.row_stride : matrix.column_stride;
    inner = ptx::thread() % LANES * VECTOR;
    outer = ptx::thread() % COPIERS / LANES;
    mn_count = mn_end - mn;
    address = address_of(matrix, batch, mn, 0) + inner * inner_stride + outer * outer_stride;
  }

  // For the `which`th operand of a work item. Along a gathered axis, only the index moves the address.
  template <class Item> DEVICE Copier(const Item& work, int which, int mn, int mn_end)
      : Copier(which ? work.problem->b[which - 1] : work.problem->a, work.batch,
               Operand::GATHERED && !Operand::GATHERS_K ? 0 : mn, mn_end) {
    if constexpr (Operand::GATHERED) {
      const int own = PICKS_INNER ? inner : outer;
      const auto& gather = work.problem->gathers[which];
      if constexpr (Operand::GATHERS_K) picks = {gather, own, work.k_begin, Steps(work).begin(1), work.k_end};
      else picks = {gather, own, mn, mn, mn_end};
      mn_count = mn_end - mn;
      pick_stride = PICKS_INNER ? inner_stride : outer_stride;
      address -= own * pick_stride;
      (PICKS_INNER ? inner_stride : outer_stride) = 0;
    }
  }

  // Fills the `part`th matrix of a tile with `k_count` elements of K from `k` on, and then zeros. Steps of K must
  // come in order.
  DEVICE void copy(const typename Operand::Number* numbers, u32 tile, int part, int k, int k_count) {
    if constexpr (Operand::GATHERED) picks.advance(k + k_count);
    const int inner_left = (INNER_IS_K ? k_count : mn_count) - inner,
              outer_left = (INNER_IS_K ? mn_count : k_count) - outer;
    u64 line = address + k * (INNER_IS_K ? inner_stride : outer_stride);
    auto along = [](int i) { return i % ACROSS * LANES * VECTOR; };
    auto down = [](int i) { return i / ACROSS * PASS; };
    auto exists = [&](int i) { return i < ACCESSES && (down(i) + PASS <= OUTER || outer + down(i) < OUTER); };
    auto pick = [&](int i) { return i < ACCESSES ? picks.picked[PICKS_INNER ? i % ACROSS : i / ACROSS] : 0; };
    // An index past the end picks nothing. Only a first step of K can stop before that.
    constexpr bool PICKS_MASK = PICKS_OUTER && (!Operand::GATHERS_K || Scheduling::K_ALIGNMENT == 1);
    auto valid = [&](int i) {
      return (down(i) < outer_left || PICKS_MASK) && along(i) < inner_left &&
             (!Operand::GATHERED || pick(i) < picks.bound);
    };
    auto source = [&](int i) {  // Called for each i in turn. A running address needs fewer registers.
      if (i > 0 && i % ACROSS == 0) line += PASS * outer_stride;
      return (Operand::GATHERED ? line + pick(i) * pick_stride : line) + along(i) * inner_stride;
    };
    Places<Operand> places(tile, part * Operand::EXTENT + (INNER_IS_K ? outer : inner), INNER_IS_K ? inner : outer);
    if constexpr (Places<Operand>::PADDED) ptx::pin(places.first);
    auto target = [&](int i, int element) {
      return INNER_IS_K ? places.at(down(i), along(i) + element) : places.at(along(i) + element, down(i));
    };

    if constexpr (Operand::ASYNC) {
#pragma unroll
      for (int i = 0; i < ACCESSES; ++i)
        if (exists(i)) ptx::copy_async<sizeof(Run)>(target(i, 0), source(i), valid(i));
    } else {
#pragma unroll
      for (int first = 0; first < ACCESSES; first += IN_FLIGHT) {
        Bits<Run> loaded[IN_FLIGHT] = {};
#pragma unroll
        for (int i = first; i < first + IN_FLIGHT; ++i) {
          const u64 from = source(i);
          if (exists(i) && valid(i)) loaded[i - first] = ptx::load_global<Bits<Run>>(from);
        }
#pragma unroll
        for (int i = first; i < first + IN_FLIGHT; ++i) {
          if (!exists(i)) continue;
          const Vector<Element, VECTOR> elements = transform(numbers, bit_cast<Run>(loaded[i - first]), valid(i));
          if constexpr (INNER_IS_K == Operand::K_MAJOR) {
            ptx::store_shared(target(i, 0), elements);
          } else {
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) ptx::store_shared(target(i, e), elements[e]);
          }
        }
      }
    }
  }

  static DEVICE Vector<Element, VECTOR> transform(const typename Operand::Number* numbers, Run run, bool valid) {
    if constexpr (Operand::MAPPED) {
#pragma unroll
      for (int e = 0; e < VECTOR; ++e)
        if (valid) run[e] = Operand::map(numbers, run[e]);
    }
    if constexpr (SAME<Source, Element>) return run;
    else if constexpr (IS_INTEGER<Source>) return convert_all<Element>(run);
    else return convert_all<Element>(convert_all<float>(run));
  }
};
