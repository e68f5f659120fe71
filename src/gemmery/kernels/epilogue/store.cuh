// The sink that stores each result in its own place.
//
// A store makes a sink for each tile, and offers it the finished results of output O, in the output's type, in one of
// two ways.

#include "epilogue/stateless.cuh"

struct StoreSink : Stateless {
  using Stateless::Stateless;
  static constexpr bool TRANSPOSES = false;  // Whether it needs the pieces of several warps as one square block.

  // A thread holds N adjacent results of one row.
  template <int O, int N> static DEVICE void take_run(const Window& window, int row, int column,
                                                      const Vector<typename Array<O>::Type, N>& run) {
    window.store<O>(row, column, run);
  }

  // A warp holds a `Piece` of fragment_store.cuh.
  template <int O, class Piece> static DEVICE void take_piece(Piece& piece) { piece.store(); }
};
