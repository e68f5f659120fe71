// The sink of symmetric results. It stores each result below the diagonal twice, and drops those above it, so every
// element has one writer. Of an element that is kept, only the row can lie outside the matrix.
// store.cuh explains the hooks.

#include "epilogue/stateless.cuh"

struct MirrorSink : Stateless {
  using Stateless::Stateless;
  static constexpr bool TRANSPOSES = true;

  // How far an element lies below the diagonal.
  static DEVICE int depth(const Window& window, int row, int column) { return window.top + row - window.left - column; }

  template <int O> static DEVICE u64 mirrored(const Window& window, int row, int column) {
    const auto& out = window.arrays[O];
    return window.address<O>(row, column) + depth(window, row, column) * (out.column_stride - out.row_stride);
  }

  template <int O, int N> static DEVICE void take_run(const Window& window, int row, int column,
                                                      const Vector<typename Array<O>::Type, N>& run) {
    if (row >= window.rows) return;
    const int below = depth(window, row, column);
    if (below >= N - 1) window.store<O>(row, column, run);
    u64 mirror = mirrored<O>(window, row, column);
#pragma unroll
    for (int i = 0; i < N; ++i, mirror += window.arrays[O].row_stride) {
      if (i < below) ptx::store_global(mirror, run[i]);
      if (i <= below && below < N - 1) ptx::store_global(window.address<O>(row, column + i), run[i]);
    }
  }

  template <int O, class Piece> static DEVICE void take_piece(Piece& piece) {
    const int top = piece.window.top + piece.row - piece.first_row(), left = piece.window.left + piece.column;
    if (top >= left + Piece::COLUMNS) {
      piece.store();
      piece.store_transposed(left, top);
    } else if (top + Piece::BLOCK_ROWS > left) {
      piece.edit([&](auto address) {
        const bool square = top == left && Piece::COLUMNS == Piece::BLOCK_ROWS;
        if (square) complete(piece, address);
        else store_one_by_one<O>(piece, address);
        return square;
      });
    }
  }

  // The diagonal runs from corner to corner, so the block holds its own mirror image. Each warp fetches that of its
  // rows.
  template <class Piece, class Address> static DEVICE void complete(const Piece& piece, Address address) {
    const u32 r = piece.first_row() + lane() % Piece::ROWS;
#pragma unroll 8
    for (u32 c = piece.first_row() + lane() / Piece::ROWS; c < Piece::COLUMNS; c += WARP / Piece::ROWS)
      if (c > r) ptx::store_shared(address(r, c), ptx::load_shared<typename Piece::Type>(address(c, r)));
  }

  // Lanes lie along a row for the stores in place, and along a column for the mirrored ones.
  template <int O, class Piece, class Address>
  static DEVICE void store_one_by_one(const Piece& piece, Address address) {
    const Window window = piece.window.from(piece.row, piece.column);
    auto at = [&](int r, int c) { return ptx::load_shared<typename Piece::Type>(address(piece.first_row() + r, c)); };
#pragma unroll 2
    for (u32 element = lane(); element < Piece::ROWS * Piece::COLUMNS; element += WARP) {
      int r = element / Piece::COLUMNS, c = element % Piece::COLUMNS;
      if (r < window.rows && depth(window, r, c) >= 0) ptx::store_global(window.address<O>(r, c), at(r, c));
      r = element % Piece::ROWS, c = element / Piece::ROWS;
      if (r < window.rows && depth(window, r, c) > 0) ptx::store_global(mirrored<O>(window, r, c), at(r, c));
    }
  }
};
