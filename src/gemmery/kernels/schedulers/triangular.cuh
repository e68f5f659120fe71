// The tiling of a square matrix's lower triangle. triangular.py is the host's twin.
//
// The triangle is folded into a rectangle: each row of the grid holds a long row of tiles, counted from the bottom, and
// then a short one, counted from the top. Of an odd number of rows, the last one has no partner.
//
// Where one side of a tile is a multiple of the other, all pairs are equally long. Otherwise the grid fits the longest,
// and the others end in a tile above the diagonal or outside the matrix, of which nothing is stored.

#include "work.cuh"

constexpr u32 common_divisor(u32 a, u32 b) { return b ? common_divisor(b, a % b) : a; }

struct Tiling {
  static DEVICE Size grid(int rows, int columns) {
    constexpr u32 ROUNDING = 2 * (CLUSTER_COLUMNS - common_divisor(CLUSTER_ROWS, CLUSTER_COLUMNS));
    const u32 down = ceil_div(rows, CLUSTER_ROWS), across = ceil_div(columns, CLUSTER_COLUMNS);
    const u32 pair = ((down + 1 - down % 2) * CLUSTER_ROWS + ROUNDING) / CLUSTER_COLUMNS;
    return {ceil_div(down, 2), min_of(pair, across + ceil_div(down / 2 * CLUSTER_ROWS, CLUSTER_COLUMNS))};
  }

  static DEVICE void place(u32& m, u32& n, int rows, Size tile) {
    const u32 down = ceil_div(rows, tile.m), long_row = down - 1 - m;
    const u32 length = ceil_div(min_of<u32>((long_row + 1) * tile.m, rows), tile.n);
    if (n < length || m < down % 2) m = long_row;
    else m -= down % 2, n -= length;
  }
};
