// The tiling that covers the whole matrix. rectangular.py is the host's twin.
//
// A tiling lays the tiles that must be computed out as a grid, which any scheduler can then walk.

#include "work.cuh"

struct Tiling {
  // The grid of a matrix, in clusters' tiles.
  static DEVICE Size grid(int rows, int columns) {
    return {ceil_div(rows, CLUSTER_ROWS), ceil_div(columns, CLUSTER_COLUMNS)};
  }

  // Turns a place in the grid into a tile of the matrix.
  static DEVICE void place(u32& m, u32& n, int rows, Size tile) {}
};
