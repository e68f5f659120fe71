// The sink of symmetric results. It stores each result below the diagonal twice, and drops those above it, so every
// element has one writer. Of an element that is kept, only the row can lie outside the matrix.
// store.cuh explains the hooks.

#include "epilogue/window.cuh"

struct Sink {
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

  // Element by element. Lanes lie along a row for the stores in place, and along a column for the mirrored ones.
  template <int O, int ROWS, int COLUMNS, class Address>
  static DEVICE void take_diagonal(const Window& window, int row, int column, Address address) {
    using Type = typename Array<O>::Type;
#pragma unroll 4
    for (u32 element = lane(); element < ROWS * COLUMNS; element += WARP) {
      const int r = element / COLUMNS, c = element % COLUMNS, down = element % ROWS, along = element / ROWS;
      const Type own = ptx::load_shared<Type>(address(r, c)), other = ptx::load_shared<Type>(address(down, along));
      if (row + r < window.rows && depth(window, row + r, column + c) >= 0)
        ptx::store_global(window.address<O>(row + r, column + c), own);
      if (row + down < window.rows && depth(window, row + down, column + along) > 0)
        ptx::store_global(mirrored<O>(window, row + down, column + along), other);
    }
  }

  // Below the diagonal, each lane gathers VECTOR rows of two adjacent columns, and stores them as two runs.
  template <int O, int ROWS, int COLUMNS, class Address>
  static DEVICE bool take_piece(const Window& window, int row, int column, Address address) {
    using Type = typename Array<O>::Type;
    const int below = depth(window, row, column);
    if (below < COLUMNS) {
      if (below + ROWS > 0) take_diagonal<O, ROWS, COLUMNS>(window, row, column, address);
      return false;
    }
    constexpr u32 VECTOR = min_of(Array<O>::VECTOR, ROWS), RUNS = ROWS / VECTOR, PASS = 2 * WARP / RUNS;
    const u32 r = lane() % RUNS * VECTOR, first = lane() / RUNS * 2;
    const u64 mirror = mirrored<O>(window, row + r, column + first);
#pragma unroll
    for (u32 c = 0; c < COLUMNS; c += PASS) {
      if (first + c >= COLUMNS || row + int(r) >= window.rows) continue;
      Vector<Type, VECTOR> runs[2];
#pragma unroll
      for (u32 i = 0; i < VECTOR; ++i) {
        const auto pair = ptx::load_shared<Vector<Type, 2>>(address(r + i, first + c));
        runs[0][i] = pair[0], runs[1][i] = pair[1];
      }
#pragma unroll
      for (u32 i = 0; i < 2; ++i) ptx::store_global(mirror + (c + i) * window.arrays[O].row_stride, runs[i]);
    }
    return true;
  }
};
