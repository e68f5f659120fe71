// The sink of gm.reduce. It stores the outputs that are not reduced, and folds each of the others into one state for
// each row of a tile, or for each column of Store::PARTIAL_ROWS rows. finish.cuh merges those. store.cuh explains the
// hooks.
//
// A reduced output's matrix holds the states: by row and tile across, or by band of rows and column.

#include <Store>

#include "epilogue/fold.cuh"
#include "epilogue/window.cuh"

template <int O> using FoldOf = Fold<Kind(Array<O>::KIND), Epilogue::Result>;

// A thread's states, for the outputs from the Oth on.
template <int O = 0> struct States : States<O + 1> {
  static constexpr int COUNT = Array<O>::FOLDS_ROWS ? Store::THREAD_ROWS : Store::THREAD_COLUMNS;
  typename FoldOf<O>::State own[COUNT];

  DEVICE States() {
#pragma unroll
    for (auto& state : own) state = FoldOf<O>::empty();
  }
};
template <> struct States<Epilogue::OUTPUTS> {};

struct FoldSink {
  static constexpr bool TRANSPOSES = false, SPANS_WARPS = Epilogue::FOLDS_COLUMNS;
  using Result = Epilogue::Result;
  const Work& work;
  States<> states;

  DEVICE FoldSink(const Work& work) : work(work) {}

  template <int O> DEVICE auto& state(int i) { return static_cast<States<O>&>(states).own[i]; }

  template <int O, int N>
  DEVICE void take_run(const Window& window, int row, int column, Vector<typename Array<O>::Type, N> run) {
    if constexpr (Array<O>::FOLDS_ROWS) {
#pragma unroll
      for (int i = 0; i < N; ++i) run[i] = column + i < window.columns ? run[i] : FoldOf<O>::identity();
      FoldOf<O>::take(state<O>(0), run, [&](int i) { return column + i; });
    } else if constexpr (Array<O>::FOLDS_COLUMNS) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Vector<Result, 1> value = {row < window.rows ? run[i] : FoldOf<O>::identity()};
        FoldOf<O>::take(state<O>(column / Store::ROW_LANES + i), value, [&](int) { return row; });
      }
    } else {
      window.store<O>(row, column, run);
    }
  }

  template <int O, class Piece> DEVICE void take_piece(Piece& piece) {
    if constexpr (Array<O>::FOLDS_ROWS) fold_rows<O>(piece);
    else if constexpr (Array<O>::FOLDS_COLUMNS) fold_columns<O>(piece);
    else piece.store();
  }

  DEVICE void end_piece(const Window&, int, int) {}

  DEVICE void end_rows(const Window& own, int row) {
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      using F = FoldOf<O>;
      if constexpr (Array<O>::FOLDS_ROWS) {
#pragma unroll
        for (int r = 0; r < Store::THREAD_ROWS; ++r) {
          const auto all = F::template across_lanes<1, Store::ROW_LANES>(F::moved(state<O>(r), own.left));
          if (lane() % Store::ROW_LANES == 0 && row + 8 * r < own.rows && own.columns > 0)
            ptx::store_global(place<O>(own.top + row + 8 * r, work.n / Tile::N), all);
          state<O>(r) = F::empty();
        }
        // Otherwise ptxas takes the warp as divergent all through a search for the next tile, and uses no uniform
        // registers.
        if constexpr (Scheduling::CUTS_ROWS) ptx::sync_warp();
      }
    });
  }

  // The warps take turns to merge their states into one row of shared memory.
  template <u32 LANES, u32 WARPS> DEVICE void end_tile(const Window& own) {
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      using F = FoldOf<O>;
      if constexpr (Array<O>::FOLDS_COLUMNS) {
        constexpr int RUN = Store::THREAD_RUN;
#pragma unroll
        for (int i = 0; i < Store::THREAD_COLUMNS; ++i)
          state<O>(i) = F::template across_lanes<Store::ROW_LANES, LANES>(F::moved(state<O>(i), own.top));
        for (u32 turn = 0; turn < WARPS; ++turn, WARPS > 1 ? ptx::sync_block() : void()) {
          if (ptx::thread() / WARP % WARPS != turn || lane() % LANES >= Store::ROW_LANES) continue;
#pragma unroll
          for (int i = 0; i < Store::THREAD_COLUMNS; ++i) {
            const int column = i / RUN * RUN * Store::ROW_LANES + i % RUN;
            const u32 at = ptx::shared_base() + (i * Store::ROW_LANES + lane()) * sizeof(typename F::State);
            const auto all = turn ? F::merge(ptx::load_shared<typename F::State>(at), state<O>(i)) : state<O>(i);
            if (turn + 1 < WARPS) ptx::store_shared(at, all);
            else if (column < own.columns) store_column<O>(work.m, own.left + column, all);
          }
        }
      }
    });
  }

 private:
  template <int O> DEVICE u64 place(int row, int column) const {
    return address_of(work.problem->arrays[O], work.batch, row, column);
  }

  // A group of rows starts anywhere, so each has one band to spare. Rows of no group have none.
  template <int O, class State> DEVICE void store_column(int top, int column, const State& state) const {
    if (top >= work.m_end || (Scheduling::CUTS_ROWS && work.fill != Fill::NONE)) return;
    ptx::store_global(place<O>(top / Store::PARTIAL_ROWS + Scheduling::CUTS_ROWS * work.batch[0], column), state);
  }

  template <int O, class Piece> DEVICE void fold_rows(Piece& piece) {
    constexpr int N = Piece::COLUMNS / 4;
    auto column = [&](int i) { return piece.column + i / 2 * 8 + i % 2; };
    Vector<Result, N> rows[2];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) rows[i / N][i % N] = piece.pairs[i % N / 2 * 2 + i / N][i % 2];
    if (piece.column + Piece::COLUMNS > piece.window.columns) {
#pragma unroll
      for (int i = 0; i < 2 * N; ++i)
        if (column(i % N) + int(lane() % 4 * 2) >= piece.window.columns) rows[i / N][i % N] = FoldOf<O>::identity();
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) FoldOf<O>::take(state<O>(r), rows[r], column);
  }

  // Each warp of the team reads a quarter of the block's columns, with several lanes to a column.
  template <int O, class Piece> DEVICE void fold_columns(Piece& piece) {
    using F = FoldOf<O>;
    constexpr int ACROSS = Piece::BUFFERED_COLUMNS / 4, DOWN = WARP / ACROSS, N = Piece::BLOCK_ROWS / DOWN;
    const int top = piece.window.top + piece.row - piece.first_row();
    const int column = piece.first_row() / 16 * ACROSS + lane() % ACROSS;
    const bool inside = column < Piece::COLUMNS && piece.column + column < piece.window.columns;
    auto row = [&](int i) { return int(i / 2 * 2 * DOWN + lane() / ACROSS * 2 + i % 2); };
    piece.edit([&](auto address) {
      Vector<Result, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] =
            inside && top + row(i) < work.m_end ? ptx::load_shared<Result>(address(row(i), column)) : F::identity();
      typename F::State own = F::empty();
      F::take(own, values, row);
      const auto all = F::template across_lanes<ACROSS, WARP>(F::moved(own, top));
      if (inside && lane() < ACROSS) store_column<O>(top, piece.window.left + piece.column + column, all);
      return false;
    });
  }
};
