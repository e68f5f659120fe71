// The order of tiles, for every scheduler. order.py is the host's twin.
//
// Tiles are numbered down a band of a few rows, then across it, so that the blocks running at one
// time share rows of A and columns of B in the L2 cache. A cluster takes a tile of blocks as one.

#include <Tiling>

constexpr u32 CLUSTER = Tile::CLUSTER_M * Tile::CLUSTER_N;

DEVICE u32 cluster_blocks() { return Scheduling::SPLITS_IN_CLUSTER ? ptx::cluster_blocks() : CLUSTER; }
// Where a block has several teams, each counts as a cluster.
DEVICE u32 cluster() {
  return Tile::TEAMS > 1 ? ptx::block() * Tile::TEAMS + ptx::thread() / Tile::TEAM : ptx::block() / cluster_blocks();
}
DEVICE u32 clusters() { return ptx::blocks() / cluster_blocks() * Tile::TEAMS; }
DEVICE u32 rank_m() { return ptx::block() % Tile::CLUSTER_M; }
DEVICE u32 rank_n() { return ptx::block() % CLUSTER / Tile::CLUSTER_M; }

DEVICE u32 tiles_of(int rows, int columns) {
  const Size grid = Tiling::grid(rows, columns);
  return grid.m * grid.n;
}

// Leaves the remainder in `n`. A Divisor, which the host prepares, needs only a multiplication.
DEVICE u32 divide(u32& n, u32 by) {
  const u32 quotient = n / by;
  n -= quotient * by;
  return quotient;
}
DEVICE u32 divide(u32& n, const Divisor& by) {
  const u32 quotient = u64(n) * by.multiplier >> by.shift;
  n -= quotient * by.value;
  return quotient;
}

// This block's part of the cluster's tile at (m, n) of the tiling's grid, in the rows [m_begin, m_end) and over all of
// K.
DEVICE Work tile_at(const Problem* problem, u32 m, u32 n, int m_begin, int m_end,
                    Size tile = {CLUSTER_ROWS, CLUSTER_COLUMNS}) {
  Tiling::place(m, n, m_end - m_begin, tile);
  const int row = (m * Tile::CLUSTER_M + rank_m()) * Tile::M, column = (n * Tile::CLUSTER_N + rank_n()) * Tile::N;
  return {problem, {}, m_begin + row, column, m_end, 0, problem->k, WHOLE, Fill::NONE};
}

// For rows that the host does not know.
DEVICE Work banded_tile(const Problem* problem, u32 tile, u32 band, int m_begin, int m_end) {
  const auto [down, across] = Tiling::grid(m_end - m_begin, problem->n);
  const u32 height = min_of(band, down);
  const u32 top = divide(tile, height * across) * height;
  const u32 n = divide(tile, min_of(height, down - top));
  return tile_at(problem, top + tile, n, m_begin, m_end);
}

// For a batch of equal matrices, whose tiles are numbered on from one matrix to the next.
DEVICE Work batched_tile(const Problem* problem, const Grid& grid, u32 tile,
                         Size size = {CLUSTER_ROWS, CLUSTER_COLUMNS}) {
  u32 matrix = divide(tile, grid.matrix_tiles);
  const u32 top = divide(tile, grid.band_tiles) * grid.band.value;
  const u32 n = top < grid.last_top ? divide(tile, grid.band) : divide(tile, grid.last_band);
  Work work = tile_at(problem, top + tile, n, 0, problem->m, size);
#pragma unroll
  for (int i = Scheduling::BATCH_RANK - 1; i > 0; --i) {
    const u32 outer = divide(matrix, grid.batch[i]);
    work.batch[i] = matrix;
    matrix = outer;
  }
  work.batch[0] = matrix;
  return work;
}
