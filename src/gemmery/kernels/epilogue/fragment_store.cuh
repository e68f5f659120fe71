// Stores accumulators that lie in quads: four lanes share a row, and a warp holds blocks of 16 rows. Each warp works
// alone, on pieces of 16 rows by PIECE columns.
//
// It applies the epilogue in its registers, writes the piece to its next buffer, and offers it to the sink. TMA stores
// it from there. Where that would cross an edge that TMA cannot see, or the output is unaligned, the warp's threads
// store it, masked and coalesced.
//
// With TRANSPOSED the outputs are column-major. Neighbouring warps then pool their buffers, so that their rows of each
// column fill one line.

#include <Store>
#include <Sink>
#include "epilogue/partials.cuh"

template <class Accumulators> struct FragmentStore {
  static constexpr u32 TEAM = Store::TRANSPOSED ? Store::PIECE / 16 : 1;  // The warps that share buffers.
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
  template <class Type, int PAIRS> DEVICE void fill(u32 buffer, const Vector<Type, 2> (&pairs)[PAIRS]) const {
    if constexpr (sizeof(Type) == 2) {
      constexpr int N = PAIRS % 4 ? 2 : 4;
#pragma unroll
      for (int i = 0; i < PAIRS; i += N) {
        Vector<u32, N> matrices;
#pragma unroll
        for (int j = 0; j < N; ++j) matrices[j] = bit_cast<u32>(pairs[i + j]);
        const u32 row = lane() / 8 % 2 * 8, column = i * 4 + lane() / 16 % (N / 2) * 8, line = lane() % 8;
        const u32 at =
            Store::TRANSPOSED ? offset<Type>(column + line, member * 16 + row) : offset<Type>(row + line, column);
        ptx::store_matrices<N, Store::TRANSPOSED>(buffer + at, matrices);
      }
    } else if constexpr (Store::TRANSPOSED) {
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) {
        const u32 row = member * 16 + lane() / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        ptx::store_shared(buffer + offset<Type>(column, row), pairs[i / 2][i % 2]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
        ptx::store_shared(buffer + offset<Type>(lane() / 4 + i % 2 * 8, i / 2 * 8 + lane() % 4 * 2), pairs[i]);
    }
  }

  template <int O, int WIDTH> static DEVICE void store_masked(const Window& window, u32 buffer, int row, int column) {
    using Type = typename Array<O>::Type;
    constexpr u32 VECTOR = min_of(Array<O>::VECTOR, Tile::N & -Tile::N), ACROSS = WIDTH / VECTOR;
    constexpr u32 LANES = min_of<u32>(WARP, ACROSS & -ACROSS), PASS = WARP / LANES;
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

  static DEVICE Window::AccumulatorRuns<2> pair(Accumulators& accumulators, int r, int c) {
    Window::AccumulatorRuns<2> runs;
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) runs[p] = {accumulators.at(p, r, c), accumulators.at(p, r, c + 1)};
    return runs;
  }

  template <int COLUMN>
  DEVICE void store_piece(const Window& window, const Work& work, Accumulators& accumulators, int block) {
    constexpr int WIDTH = min_of(Store::PIECE, Tile::N - COLUMN), PAIRS = WIDTH / 4;
    const int row = Accumulators::row(2 * block);
    const Window own = window.from(lane() / 4, lane() % 4 * 2);
    Window::ResultRuns<2> results[PAIRS];
    ArgumentRuns<2> upper, lower;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2) {
      const int c = COLUMN / 4 + i;
      own.load_arguments(upper, row, Accumulators::column(c), i > 0);
      results[i] = own.apply<2>(pair(accumulators, 2 * block, c), upper);
      own.load_arguments(lower, row + 8, Accumulators::column(c), i > 0, &upper);
      results[i + 1] = own.apply<2>(pair(accumulators, 2 * block + 1, c), lower);
    }
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      using Type = typename Array<O>::Type;
      Vector<Type, 2> pairs[PAIRS];
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) pairs[i] = convert_all<Type>(results[i][O]);
      turn ^= Store::BUFFERS - 1;
      const u32 buffer =
          ptx::shared_base() + Store::OFFSET + (Store::BUFFERS * team + turn) * TEAM * Store::BUFFER_BYTES;
      if constexpr (Store::TMA) ptx::wait_stores<Store::BUFFERS - 1>();
      sync_team();
      fill(buffer, pairs);
      if constexpr (Store::TMA) ptx::fence_async();
      sync_team();
      auto store_lines = [&](u32 line, int inner, int outer) {
        if (ptx::elect())
          ptx::store_box(buffer + offset<Type>(line, 0), window.params.out_map[O],
                         box_at(work.problem->arrays[O], work.batch, inner, outer + line));
      };
      if constexpr (Store::TRANSPOSED) {
#pragma unroll
        for (u32 first = 0; first < WIDTH; first += 8 * TEAM)
          if (first + 8 * member < WIDTH)
            store_lines(first + 8 * member, work.m + warp_row - 16 * member + row, work.n + COLUMN);
      } else if (Sink::take_piece<O, 16, WIDTH>(window, row, COLUMN,
                                                [&](u32 r, u32 c) { return buffer + offset<Type>(r, c); })) {
        if (Store::TMA && WIDTH == Store::PIECE && (!Scheduling::CUTS_ROWS || row + 16 <= window.rows))
          store_lines(0, work.n + COLUMN, work.m + warp_row + row);
        else store_masked<O, WIDTH>(window, buffer, row, COLUMN);
      }
      if constexpr (Store::TMA) ptx::commit_stores();
    });
  }

  DEVICE void run(const Params& params, const Work& work, Accumulators& accumulators) {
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
#pragma unroll
    for (int block = 0; block < Accumulators::ROWS / 2; ++block)
      static_for<ceil_div(Tile::N, Store::PIECE)>([&](auto piece) {
        constexpr int COLUMN = decltype(piece)::VALUE * Store::PIECE;
        if (Accumulators::row(2 * block) < window.rows + int(16 * member) && COLUMN < window.columns)
          store_piece<COLUMN>(window, work, accumulators, block);
      });
  }

  // The block's shared memory must last until TMA has read it.
  DEVICE void finish() const {
    if constexpr (Store::TMA) ptx::wait_stores<0>();
  }
};
