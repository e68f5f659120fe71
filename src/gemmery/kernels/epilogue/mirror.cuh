// The sink of symmetric results. It stores each result below the diagonal twice, and drops those above it, so every
// element has one writer. store.cuh explains the hooks.

#include "epilogue/window.cuh"

struct Sink {
  // How far an element lies below the diagonal.
  static DEVICE int depth(const Window& window, int row, int column) { return window.top + row - window.left - column; }

  template <int O> static DEVICE u64 mirrored(const Window& window, int row, int column) {
    const auto& out = window.arrays[O];
    return window.address<O>(row, column) + depth(window, row, column) * (out.column_stride - out.row_stride);
  }

  // Of an element on or below the diagonal, only the row can lie outside the matrix.
  template <int O>
  static DEVICE void take_one(const Window& window, int row, int column, typename Array<O>::Type value) {
    if (row >= window.rows || depth(window, row, column) < 0) return;
    ptx::store_global(window.address<O>(row, column), value);
    if (depth(window, row, column) > 0) ptx::store_global(mirrored<O>(window, row, column), value);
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

  // Below the diagonal, each lane gathers VECTOR rows of two adjacent columns, and stores them as two runs.
  template <int O, int ROWS, int COLUMNS, class Address>
  static DEVICE bool take_piece(const Window& window, int row, int column, Address address) {
    using Type = typename Array<O>::Type;
    const int below = depth(window, row, column);
    if (below < COLUMNS) {
#pragma unroll 1
      for (u32 r = min_of(max_of(-below, 0), ROWS); r < ROWS; ++r)
#pragma unroll
        for (u32 c = 0; c < COLUMNS; c += WARP)
          if (c + lane() < COLUMNS)
            take_one<O>(window, row + r, column + c + lane(), ptx::load_shared<Type>(address(r, c + lane())));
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
