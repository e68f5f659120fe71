// Stores accumulators that lie in quads: four lanes share a row, and a warp holds blocks of 16 rows. Each warp works
// alone, on pieces of 16 rows by PIECE columns.
//
// It applies the epilogue in its registers, and offers the piece to the sink. To store it, the warp writes it to its
// next buffer, and TMA takes it from there. Where that would cross an edge that TMA cannot see, or the output is
// unaligned, the warp's threads store it, masked and coalesced.
//
// Arguments are requested as early as registers allow: EARLY pieces of them before the mainloop, and up to GROWTH more
// whenever a piece has freed its accumulators.
//
// With TRANSPOSED the outputs are column-major. For that, or for a sink that transposes, a team of neighbouring warps
// pool their buffers, so that their rows of each column fill one line.

#include <Sink>
#include <Store>

#include "epilogue/partials.cuh"
#include "epilogue/piece_arguments.cuh"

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

  template <class Type> static DEVICE u32 offset(u32 row, u32 column) {
    constexpr u32 PITCH = Store::PIECE * sizeof(Type);
    return row * PITCH + (column * u32(sizeof(Type)) ^ row * PITCH / 128 % (PITCH / 16) * 16);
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
      const u32 buffer = buffered<Store::TRANSPOSED>();
      if constexpr (Store::TRANSPOSED) {
#pragma unroll
        for (u32 first = 0; first < WIDTH; first += 8 * TEAM)
          if (const u32 line = first + 8 * owner.member; line < WIDTH)
            store_box(buffer + offset<Type>(line, 0), window.top - first_row() + row, window.left + column + line);
      } else {
        store_rows<WIDTH>(window, buffer, row, column, !Scheduling::CUTS_ROWS || row + 16 <= window.rows);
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
      publish();
      if (stores) store_rows<WIDTH>(window, buffer, row, column, true);
      commit();
    }

   private:
    template <bool TRANSPOSE> DEVICE u32 buffered() {
      owner.turn ^= Store::BUFFERS - 1;
      const u32 buffer =
          ptx::shared_base() + Store::OFFSET + (Store::BUFFERS * owner.team + owner.turn) * TEAM * Store::BUFFER_BYTES;
      if constexpr (Store::TMA) ptx::wait_stores<Store::BUFFERS - 1>();
      owner.sync_team();
      owner.template fill<TRANSPOSE>(buffer, pairs);
      publish();
      return buffer;
    }

    DEVICE void publish() const {
      if constexpr (Store::TMA) ptx::fence_async();
      owner.sync_team();
    }

    // Every use of a buffer ends in one group of stores, even an empty one, since `buffered` counts them.
    static DEVICE void commit() {
      if constexpr (Store::TMA) ptx::commit_stores();
    }

    DEVICE void store_box(u32 from, int inner, int outer) const {
      if (ptx::elect())
        ptx::store_box(from, window.params.out_map[O], box_at(work.problem->arrays[O], work.batch, inner, outer));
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

  template <int COLUMN> DEVICE void store_piece(Sink& sink, const Window& window, const Work& work,
                                                Accumulators& accumulators, int block,
                                                const PieceArguments<>& arguments) {
    constexpr int WIDTH = min_of(Store::PIECE, Tile::N - COLUMN), PAIRS = WIDTH / 4;
    const int row = Accumulators::row(2 * block);
    Window::ResultRuns<2> results[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      ArgumentRuns<2> runs;
      arguments.read(runs, i);
      results[i] = window.apply<2>(pair(accumulators, 2 * block + i % 2, COLUMN / 4 + i / 2 * 2), runs);
    }
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      Piece<O, WIDTH> piece = {*this, window, work, row, COLUMN};
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) piece.pairs[i] = convert_all<typename Array<O>::Type>(results[i][O]);
      sink.take_piece<O>(piece);
    });
  }

  template <int FIRST, int END> static DEVICE void request(const Window& window, Arguments& arguments) {
    const Window own = window.from(lane() / 4, lane() % 4 * 2);
#pragma unroll
    for (int i = FIRST; i < min_of(END, PIECES); ++i)
      arguments[i].request(own, Accumulators::row(i / ACROSS * 2), i % ACROSS * Store::PIECE);
  }

  DEVICE void begin(const Params& params, const Work& work, Arguments& arguments) const {
    request<0, Store::EARLY>(Window(params, work).from(warp_row, 0), arguments);
  }

  DEVICE void run(const Params& params, const Work& work, Accumulators& accumulators, Arguments& arguments) {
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
      constexpr int I = decltype(piece)::VALUE, BLOCK = I / ACROSS, COLUMN = I % ACROSS * Store::PIECE;
      constexpr int ROW = Accumulators::row(2 * BLOCK), END = Store::EARLY + 1 + I * Store::GROWTH;
      constexpr bool AHEAD = Store::EARLY > 0 || Store::GROWTH > 1;
      if constexpr (AHEAD) request<I ? END - Store::GROWTH : Store::EARLY, END>(window, arguments);
      if (ROW < window.rows + int(16 * member) && COLUMN < window.columns) {
        if constexpr (!AHEAD) request<I, I + 1>(window, arguments);
        store_piece<COLUMN>(sink, window, work, accumulators, BLOCK, arguments[I]);
      }
      if constexpr (I % ACROSS == ACROSS - 1) sink.end_rows(window.from(lane() / 4, lane() % 4 * 2), ROW);
    });
  }

  // The block's shared memory must last until TMA has read it.
  DEVICE void finish() const {
    if constexpr (Store::TMA) ptx::wait_stores<0>();
  }
};
