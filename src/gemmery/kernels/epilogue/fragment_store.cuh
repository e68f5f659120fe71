// Stores accumulators that lie in quads: four lanes share a row, and a warp holds blocks of 16 rows. Each warp works
// alone, on pieces of 16 rows by PIECE columns.
//
// It applies the epilogue in its registers, and offers the piece to the sink. To store it, the warp writes it to its
// next buffer, and TMA takes it from there. Where that would cross an edge that TMA cannot see, or the output is
// unaligned, the warp's threads store it, masked and coalesced.
//
// Arguments are requested as early as registers allow: EARLY pieces of them before the mainloop, and up to GROWTH more
// whenever a piece has freed its accumulators. With BOXED, the mainloop supplies the full ones in shared memory
// instead.
//
// With TOGETHER, each stored output has a buffer of its own, so that a piece takes one wait and one fence for all.
//
// With TRANSPOSED the outputs are column-major. For that, or for a sink that transposes, a team of neighbouring warps
// pool their buffers, so that their rows of each column fill one line.

#include <Sink>
#include <Store>

#include "epilogue/partials.cuh"
#include "epilogue/piece_arguments.cuh"

template <int O> constexpr int STORED_BEFORE = STORED_BEFORE<O - 1> + Array<O - 1>::STORED;
template <> constexpr int STORED_BEFORE<0> = 0;

// A thread's pairs of each output from the Oth on, in the outputs' types and in whole registers.
template <int PAIRS, int O = 0> struct Converted {
  using Pair = Vector<typename Array<O>::Type, 2>;
  Bits<Pair> pairs[PAIRS];
  Converted<PAIRS, O + 1> others;

  DEVICE void set(int i, const Window::ResultRuns<2>& runs) {
    pairs[i] = bit_cast<Bits<Pair>>(convert_all<typename Array<O>::Type>(runs[O]));
    others.set(i, runs);
  }
  template <int WANTED> DEVICE auto get(int i) const {
    if constexpr (WANTED == O) return bit_cast<Pair>(pairs[i]);
    else return others.template get<WANTED>(i);
  }
};
template <int PAIRS> struct Converted<PAIRS, Epilogue::OUTPUTS> {
  DEVICE void set(int, const Window::ResultRuns<2>&) {}
};

template <class Accumulators> struct FragmentStore {
  // The warps that share buffers.
  static constexpr u32 TEAM = Sink::SPANS_WARPS ? 4 : Store::TRANSPOSED || Sink::TRANSPOSES ? Store::PIECE / 16 : 1;
  static constexpr int ACROSS = ceil_div(Tile::N, Store::PIECE), PIECES = Accumulators::ROWS / 2 * ACROSS;
  using Arguments = PieceArguments<>[PIECES];
  u32 team, member, warp_row, turn = 0;

  DEVICE FragmentStore(u32 math_warp, u32 warp_row)
      : team(math_warp / TEAM), member(math_warp % TEAM), warp_row(warp_row) {}

  DEVICE void sync_team() const {
    if constexpr (TEAM == 1) ptx::sync_warp();
    else ptx::sync_named(1 + team, TEAM * WARP);
  }

  DEVICE u32 buffer(u32 index) const {
    return ptx::shared_base() + Store::OFFSET + (Store::BUFFERS * team + index) * TEAM * Store::BUFFER_BYTES;
  }

  DEVICE void publish() const {
    if constexpr (Store::TMA) ptx::fence_async();
    sync_team();
  }

  // Whether TMA may store 16 rows. It does not see the end of a group.
  static DEVICE bool is_whole(const Window& window, int row) {
    return !Scheduling::CUTS_ROWS || row + 16 <= window.rows;
  }

  template <int O>
  static DEVICE void store_box(const Window& window, const Work& work, u32 from, int inner, int outer) {
    ptx::store_box(from, window.params.out_map[O], box_at(work.problem->arrays[O], work.batch, inner, outer));
  }

  template <class Type> static DEVICE u32 offset(u32 row, u32 column) {
    return swizzled<Store::PIECE * sizeof(Type)>(row, column * sizeof(Type));
  }

  // `pairs` alternates between the upper and the lower 8 rows, then moves right by 8 columns.
  template <bool TRANSPOSE, class Type, int PAIRS>
  DEVICE void fill(u32 buffer, const Vector<Type, 2> (&pairs)[PAIRS]) const {
    if constexpr (sizeof(Type) == 2) {
      constexpr int N = PAIRS % 4 ? 2 : 4;
#pragma unroll
      for (int i = 0; i < PAIRS; i += N) {
        Vector<u32, N> matrices;
#pragma unroll
        for (int j = 0; j < N; ++j) matrices[j] = bit_cast<u32>(pairs[i + j]);
        const u32 row = lane() / 8 % 2 * 8, column = i * 4 + lane() / 16 % (N / 2) * 8, line = lane() % 8;
        const u32 at =
            TRANSPOSE ? offset<Type>(column + line, member * 16 + row) : offset<Type>(member * 16 + row + line, column);
        ptx::store_matrices<N, TRANSPOSE>(buffer + at, matrices);
      }
    } else if constexpr (TRANSPOSE) {
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) {
        const u32 row = member * 16 + lane() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        ptx::store_shared(buffer + offset<Type>(column, row), pairs[i / 2][i % 2]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
        ptx::store_shared(buffer + offset<Type>(member * 16 + lane() / 4 + i % 2 * 8, i / 2 * 8 + lane() % 4 * 2),
                          pairs[i]);
    }
  }

  template <int O, int WIDTH> static DEVICE void store_masked(const Window& window, u32 buffer, int row, int column) {
    using Type = typename Array<O>::Type;
    constexpr u32 VECTOR = min_of(Array<O>::VECTOR, Tile::N & -Tile::N), RUNS = WIDTH / VECTOR;
    constexpr u32 LANES = min_of<u32>(WARP, RUNS & -RUNS), PASS = WARP / LANES;
    if (PASS > 16 && lane() >= 16) return;
    const u32 r = lane() / LANES, c = lane() % LANES * VECTOR;
    const Window own = window.from(r, c);
#pragma unroll
    for (u32 down = 0; down < 16; down += PASS)
#pragma unroll
      for (u32 along = 0; along < WIDTH; along += LANES * VECTOR)
        own.store<O>(row + down, column + along,
                     ptx::load_shared<Vector<Type, VECTOR>>(buffer + offset<Type>(r + down, c + along)));
  }

  // A warp's results for output O, at (row, column) of its window. The team's pieces form a block, and all its warps
  // must make the same calls.
  template <int O, int WIDTH> struct Piece {
    using Type = typename Array<O>::Type;
    static constexpr int ROWS = 16, COLUMNS = WIDTH, BLOCK_ROWS = 16 * TEAM, BUFFERED_COLUMNS = Store::PIECE;
    FragmentStore& owner;
    const Window& window;
    const Work& work;
    const int row, column;
    Vector<Type, 2> pairs[WIDTH / 4];

    // Its first row within the block.
    DEVICE int first_row() const { return 16 * owner.member; }

    DEVICE void store() {
      if constexpr (Store::TOGETHER) return owner.template fill<false>(owner.buffer(STORED_BEFORE<O>), pairs);
      const u32 buffer = buffered<Store::TRANSPOSED>();
      if constexpr (Store::TRANSPOSED) {
#pragma unroll
        for (u32 first = 0; first < WIDTH; first += 8 * TEAM)
          if (const u32 line = first + 8 * owner.member; line < WIDTH)
            store_box(buffer + offset<Type>(line, 0), window.top - first_row() + row, window.left + column + line);
      } else {
        store_rows<WIDTH>(window, buffer, row, column, is_whole(window, row));
      }
      commit();
    }

    // Stores the block's transpose, with its origin at (top, left) of the output.
    DEVICE void store_transposed(int top, int left) {
      const u32 buffer = buffered<true>();
      Window lines = window.from(top + first_row() - window.top, left - window.left);
      lines.rows = min_of(lines.rows, WIDTH - first_row());
      if (first_row() < WIDTH) store_rows<Store::PIECE>(lines, buffer, 0, 0, first_row() + 16 <= WIDTH);
      commit();
    }

    // Shows `visit` the block in shared memory, at `address(r, c)`. It may change this warp's rows, and returns whether
    // to store them.
    template <class Visit> DEVICE void edit(Visit visit) {
      const u32 buffer = buffered<false>();
      const bool stores = visit([&](u32 r, u32 c) { return buffer + offset<Type>(r, c); });
      owner.publish();
      if (stores) store_rows<WIDTH>(window, buffer, row, column, true);
      commit();
    }

   private:
    template <bool TRANSPOSE> DEVICE u32 buffered() {
      owner.turn ^= Store::BUFFERS - 1;
      const u32 buffer = owner.buffer(owner.turn);
      if constexpr (Store::TMA) ptx::wait_stores<Store::BUFFERS - 1>();
      owner.sync_team();
      owner.template fill<TRANSPOSE>(buffer, pairs);
      owner.publish();
      return buffer;
    }

    // Every use of a buffer ends in one group of stores, even an empty one, since `buffered` counts them.
    static DEVICE void commit() {
      if constexpr (Store::TMA) ptx::commit_stores();
    }

    DEVICE void store_box(u32 from, int inner, int outer) const {
      if (ptx::elect()) FragmentStore::store_box<O>(window, work, from, inner, outer);
    }

    // This warp's 16 lines of the buffer. TMA clips them only at the matrix's own edges.
    template <int LENGTH> DEVICE void store_rows(const Window& to, u32 buffer, int down, int along, bool whole) const {
      const u32 own = buffer + offset<Type>(first_row(), 0);
      if (Store::TMA && LENGTH == Store::PIECE && whole) store_box(own, to.left + along, to.top + down);
      else store_masked<O, LENGTH>(to, own, down, along);
    }
  };

  static DEVICE Window::AccumulatorRuns<2> pair(Accumulators& accumulators, int r, int c) {
    Window::AccumulatorRuns<2> runs;
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) runs[p] = {accumulators.at(p, r, c), accumulators.at(p, r, c + 1)};
    return runs;
  }

  // Where the Ith piece lies in the warp's window.
  template <int I> struct Place {
    static constexpr int BLOCK = I / ACROSS, ROW = Accumulators::row(2 * BLOCK), COLUMN = I % ACROSS * Store::PIECE;
    static constexpr int WIDTH = min_of(Store::PIECE, Tile::N - COLUMN), PAIRS = WIDTH / 4;
  };

  // Gives `take` the results of each pair of the Ith piece. Unless it is `inside`, any values will do.
  template <int I, class Take> DEVICE void compute(const Window& window, Accumulators& accumulators,
                                                   Arguments& arguments, u32 boxes, bool inside, Take take) const {
    using P = Place<I>;
    constexpr bool SELECTS = Epilogue::ARRAYS == 1;  // With the fullest tiles, a branch for `fill` would spill.
    if ((!SELECTS && window.fill != Fill::NONE) || !inside) {
#pragma unroll
      for (int i = 0; i < P::PAIRS; ++i) take(i, window.filled<2>());
      return;
    }
    arguments[I].template unbox<P::WIDTH>(boxes, warp_row % BOX_ROWS);
#pragma unroll
    for (int i = 0; i < P::PAIRS; ++i) {
      ArgumentRuns<2> runs;
      arguments[I].read(runs, i, arguments[P::BLOCK * ACROSS]);
      take(i, window.apply<2, SELECTS>(pair(accumulators, 2 * P::BLOCK + i % 2, P::COLUMN / 4 + i / 2 * 2), runs));
    }
  }

  // `result(o, i)` is the ith pair of an output, in its type.
  template <int I, class Result> DEVICE void offer(Sink& sink, const Window& window, const Work& work, Result result) {
    using P = Place<I>;
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      Piece<O, P::WIDTH> piece = {*this, window, work, P::ROW, P::COLUMN};
#pragma unroll
      for (int i = 0; i < P::PAIRS; ++i) piece.pairs[i] = result(o, i);
      sink.take_piece<O>(piece);
    });
  }

  // Sends what the sink has left in the outputs' own buffers.
  template <int I> DEVICE void store_together(const Window& window, const Work& work) const {
    using P = Place<I>;
    auto each_stored = [&](auto visit) {
      static_for<Epilogue::OUTPUTS>([&](auto o) {
        if constexpr (Array<decltype(o)::VALUE>::STORED) visit(o, buffer(STORED_BEFORE<decltype(o)::VALUE>));
      });
    };
    publish();
    if (P::WIDTH < Store::PIECE || !is_whole(window, P::ROW)) {
      // This is rare. A window of its own keeps the outputs' addresses from taking registers all through the tile.
      Work pinned = work;
      ptx::pin(pinned.m), ptx::pin(pinned.n), ptx::pin(pinned.batch[0]);
      const Window own = Window(window.params, pinned).from(warp_row, 0);
      each_stored([&](auto o, u32 from) { store_masked<decltype(o)::VALUE, P::WIDTH>(own, from, P::ROW, P::COLUMN); });
    } else if (ptx::elect()) {
      each_stored([&](auto o, u32 from) {
        store_box<decltype(o)::VALUE>(window, work, from, window.left + P::COLUMN, window.top + P::ROW);
      });
    }
    ptx::commit_stores();
  }

  template <int I, class Supply> DEVICE void store_piece(Sink& sink, const Window& window, const Work& work,
                                                         Accumulators& accumulators, Arguments& arguments,
                                                         Supply& supply) {
    using P = Place<I>;
    constexpr int END = Store::EARLY + 1 + I * Store::GROWTH;
    constexpr bool AHEAD = Store::EARLY > 0 || Store::GROWTH > 1;
    if constexpr (AHEAD) request<I ? END - Store::GROWTH : Store::EARLY, END>(window, arguments);
    const bool inside = P::ROW < window.rows + int(16 * member) && P::COLUMN < window.columns;
    Converted<P::PAIRS> converted;
    supply.template with_piece<I>([&](u32 boxes) {
      if (!Store::TOGETHER && !inside) return;
      if constexpr (!AHEAD) request<I, I + 1>(window, arguments);
      if constexpr (Store::TOGETHER) {
        compute<I>(window, accumulators, arguments, boxes, inside,
                   [&](int i, const auto& runs) { converted.set(i, runs); });
      } else {
        Window::ResultRuns<2> results[P::PAIRS];
        compute<I>(window, accumulators, arguments, boxes, true, [&](int i, const auto& runs) { results[i] = runs; });
        offer<I>(sink, window, work, [&](auto o, int i) {
          return convert_all<typename Array<decltype(o)::VALUE>::Type>(results[i][o.VALUE]);
        });
      }
    });
    if constexpr (Store::TOGETHER) {
      // Within the branch, ptxas would move this wait ahead of the arithmetic that is meant to hide it.
      ptx::wait_stores<0>();
      sync_team();
      if (!inside) return;
      offer<I>(sink, window, work, [&](auto o, int i) { return converted.template get<decltype(o)::VALUE>(i); });
      store_together<I>(window, work);
    }
  }

  template <int FIRST, int END, bool TO_KEEP = false>
  static DEVICE void request(const Window& window, Arguments& arguments) {
    const Window own = window.from(lane() / 4, lane() % 4 * 2);
#pragma unroll
    for (int i = FIRST; i < min_of(END, PIECES); ++i)
      if (!TO_KEEP || i % ACROSS == 0)
        arguments[i].template request<TO_KEEP>(own, Accumulators::row(i / ACROSS * 2), i % ACROSS * Store::PIECE);
  }

  DEVICE void begin(const Params& params, const Work& work, Arguments& arguments) const {
    const Window window = Window(params, work).from(warp_row, 0);
    request<0, PIECES, true>(window, arguments);
    request<0, Store::EARLY>(window, arguments);
  }

  // `supply` has the `with_piece` of mainloops/wgmma/argument_stages.cuh.
  template <class Supply> DEVICE void run(const Params& params, const Work& work, Accumulators& accumulators,
                                          Arguments& arguments, Supply supply) {
    const Window window = Window(params, work).from(warp_row, 0);
    if (Scheduling::LEAVES_PARTIALS && work.slot != WHOLE) {
      const Partials partials(params, work.slot, warp_row + lane() / 4, lane() % 4 * 2);
#pragma unroll
      for (int r = 0; r < Accumulators::ROWS; ++r)
#pragma unroll
        for (int c = 0; c < Accumulators::COLUMNS; c += 2)
          if (Accumulators::row(r) + int(lane() / 4) < window.rows)
            partials.store<2>(pair(accumulators, r, c), Accumulators::row(r), Accumulators::column(c));
      return;
    }
    Sink sink(work);
    static_for<PIECES>([&](auto piece) {
      constexpr int I = decltype(piece)::VALUE;
      store_piece<I>(sink, window, work, accumulators, arguments, supply);
      sink.end_piece(window, Place<I>::ROW, Place<I>::COLUMN + Place<I>::WIDTH);
      if constexpr (I % ACROSS == ACROSS - 1) sink.end_rows(window.from(lane() / 4, lane() % 4 * 2), Place<I>::ROW);
    });
  }

  // The block's shared memory must last until TMA has read it.
  DEVICE void finish() const {
    if constexpr (Store::TMA) ptx::wait_stores<0>();
  }
};
