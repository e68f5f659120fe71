// A thread's share of the arguments of one piece of fragment_store.cuh, from the Ith array on, on their way from
// memory. What a row or a column shares is held once.

#include <Store>

#include "epilogue/window.cuh"

template <int I = Epilogue::OUTPUTS> struct PieceArguments {
  static constexpr int DOWN = Array<I>::ROWS_DIFFER ? 2 : 1, ACROSS = Array<I>::COLUMNS_DIFFER ? Store::PIECE / 8 : 1;
  Window::Requested<I, 2> pairs[DOWN][ACROSS];
  PieceArguments<I + 1> others;

  DEVICE void request(const Window& own, int row, int column) {
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i)
      if (const int along = column + i / DOWN * 8; along < Tile::N)
        pairs[i % DOWN][i / DOWN] = own.request<I, 2>(row + i % DOWN * 8, along);
    others.request(own, row, column);
  }

  // Of the `i`th pair, which alternates between the upper and the lower row.
  DEVICE void read(ArgumentRuns<2>& runs, int i) const {
    static_cast<ArgumentRuns<2, I>&>(runs).run = pairs[i % DOWN][i / 2 % ACROSS].values();
    others.read(runs, i);
  }
};

template <> struct PieceArguments<Epilogue::ARRAYS> {
  DEVICE void request(const Window&, int, int) {}
  DEVICE void read(ArgumentRuns<2>&, int) const {}
};
