// Full-matrix arguments that TMA brings to shared memory. A warpgroup's share of one piece of fragment_store.cuh lies
// in boxes of 64 rows, one argument after another.

#include <Store>

#include "epilogue/window.cuh"

constexpr int BOX_ROWS = 64;

// Of a byte in lines of PITCH bytes, which TMA swizzles at their own width.
template <u32 PITCH> DEVICE u32 swizzled(u32 row, u32 byte) {
  return row * PITCH + (byte ^ row * PITCH / 128 % (PITCH / 16) * 16);
}

template <int I> struct Boxes {
  using Type = typename Array<I>::Type;
  using Pair = Window::Requested<I, 2>;
  static constexpr bool USED = Store::BOXED && Array<I>::ROWS_DIFFER && Array<I>::COLUMNS_DIFFER;
  static constexpr u32 COLUMNS = min_of<u32>(Store::PIECE, 128 / sizeof(Type)), PITCH = COLUMNS * sizeof(Type);
  static constexpr u32 BYTES = USED * BOX_ROWS * Store::PIECE * sizeof(Type);
  static constexpr u32 OFFSET = Boxes<I - 1>::OFFSET + Boxes<I - 1>::BYTES,
                       MAP = Boxes<I - 1>::MAP + Boxes<I - 1>::USED;

  static DEVICE u32 offset(u32 row, u32 column) {
    return OFFSET + column / COLUMNS * BOX_ROWS * PITCH + swizzled<PITCH>(row, column % COLUMNS * sizeof(Type));
  }

  // Of the piece at (row, column) of the matrix.
  template <class Maps>
  static DEVICE void fetch(const Maps& params, const Work& work, u32 boxes, int row, int column, u32 barrier) {
#pragma unroll
    for (u32 along = 0; along < Store::PIECE; along += COLUMNS)
      ptx::load_box(boxes + offset(0, along), params.argument_maps[MAP],
                    box_at(work.problem->arrays[I], work.batch, column + along, row), barrier);
  }

  // A thread's pairs in the first WIDTH columns of its warp's 16 rows, by upper or lower row and then from the left.
  template <int WIDTH, class Pairs> static DEVICE void read(Pairs& pairs, u32 boxes, u32 top) {
    if constexpr (sizeof(Type) == 2) {
      constexpr int N = WIDTH % 16 ? 2 : 4;
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i += N) {
        const u32 at = offset(top + lane() % 16, i * 4 + lane() / 16 % (N / 2) * 8);
        const auto matrices = ptx::load_matrices<N, false>(boxes + at);
#pragma unroll
        for (int j = 0; j < N; ++j) pairs[j % 2][(i + j) / 2] = bit_cast<Pair>(matrices[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) {
        const u32 at = offset(top + lane() / 4 + i % 2 * 8, i / 2 * 8 + lane() % 4 * 2);
        pairs[i % 2][i / 2] = bit_cast<Pair>(ptx::load_shared<Bits<Vector<Type, 2>>>(boxes + at));
      }
    }
  }
};

template <> struct Boxes<Epilogue::OUTPUTS - 1> {
  static constexpr u32 USED = 0, BYTES = 0, OFFSET = 0, MAP = 0;
};

// Visits the `Boxes` of each argument that has some, and its matrix.
template <class Visit> DEVICE void each_boxed(const Work& work, Visit visit) {
  static_for<Epilogue::ARRAYS, Epilogue::OUTPUTS>([&](auto i) {
    constexpr int I = decltype(i)::VALUE;
    if constexpr (Boxes<I>::USED) visit(Boxes<I>{}, work.problem->arrays[I]);
  });
}
