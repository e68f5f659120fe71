// A thread's share of the arguments of one piece of fragment_store.cuh, from the Ith array on. What a row or a column
// shares is held once.
//
// An argument comes in one of three ways. It is requested from global memory for each piece. Or it is boxed, and taken
// from shared memory just before its use. Or it is the same all along a row, and the first piece keeps it for the rest.

#include "epilogue/argument_boxes.cuh"

template <int I = Epilogue::OUTPUTS> struct PieceArguments {
  static constexpr int DOWN = Array<I>::ROWS_DIFFER ? 2 : 1, ACROSS = Array<I>::COLUMNS_DIFFER ? Store::PIECE / 8 : 1;
  static constexpr bool KEPT = Store::KEEPS_ROWS && !Array<I>::COLUMNS_DIFFER;
  Window::Requested<I, KEPT ? 1 : 2> runs[DOWN][ACROSS];
  PieceArguments<I + 1> others;

  // Either those that are kept, or those that are requested for each piece.
  template <bool TO_KEEP> DEVICE void request(const Window& own, int row, int column) {
    if constexpr (KEPT == TO_KEEP && !Boxes<I>::USED) {
#pragma unroll
      for (int i = 0; i < DOWN * ACROSS; ++i)
        if (const int along = column + i / DOWN * 8; along < Tile::N)
          runs[i % DOWN][i / DOWN] = own.request<I, KEPT ? 1 : 2>(row + i % DOWN * 8, along);
    }
    others.template request<TO_KEEP>(own, row, column);
  }

  template <int WIDTH> DEVICE void unbox(u32 boxes, u32 top) {
    if constexpr (Boxes<I>::USED) Boxes<I>::template read<WIDTH>(runs, boxes, top);
    others.template unbox<WIDTH>(boxes, top);
  }

  // Of the `i`th pair, which alternates between the upper and the lower row.
  DEVICE void read(ArgumentRuns<2>& pair, int i, const PieceArguments& first) const {
    auto& run = static_cast<ArgumentRuns<2, I>&>(pair).run;
    if constexpr (KEPT) run[0] = run[1] = first.runs[i % DOWN][0].values()[0];
    else run = runs[i % DOWN][i / 2 % ACROSS].values();
    others.read(pair, i, first.others);
  }
};

template <> struct PieceArguments<Epilogue::ARRAYS> {
  template <bool TO_KEEP> DEVICE void request(const Window&, int, int) {}
  template <int WIDTH> DEVICE void unbox(u32, u32) {}
  DEVICE void read(ArgumentRuns<2>&, int, const PieceArguments&) const {}
};
