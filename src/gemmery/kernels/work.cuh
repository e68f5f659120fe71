// The work item: all that a scheduler tells a mainloop and an epilogue.
//
// A scheduler is a struct with `TileScheduler(const Params&)` and `bool next(Work&)`. Whole warps call it, and every
// thread of a team gets the same items in the same order. A team is a whole block, but for the streaming mainloop.
// Mainloops know it as `Scheduler`, which may wrap it.

#include <Params>
#include <Scheduling>
#include <Tile>

using Batch = Vector<int, Scheduling::BATCH_RANK>;

constexpr int WHOLE = -1;
struct Size {
  u32 m, n;
};
constexpr u32 CLUSTER_ROWS = Tile::M * Tile::CLUSTER_M, CLUSTER_COLUMNS = Tile::N * Tile::CLUSTER_N;

enum class Fill { NONE, ZERO, INVALID };

struct Work {
  const Problem* problem;
  Batch batch;
  int m, n;            // The tile's first row and column. In a cluster, a tile may lie outside the matrix.
  int m_end;           // Rows from here on belong to somebody else.
  int k_begin, k_end;  // Exact to the element, and maybe empty.
  int slot;            // Where the partial sums of a split tile go, or WHOLE.
  Fill fill;           // Stands in for the epilogue's result.
};

DEVICE u32 lane() { return ptx::thread() % WARP; }
// Through a shuffle, so that the compiler knows it to be uniform.
DEVICE u32 warp() { return ptx::shuffle(ptx::thread() / WARP, 0); }
// Likewise, so that the compiler keeps it in a register, and does not work it out again in every step.
DEVICE u32 kept(u32 value) { return ptx::shuffle(value, lane()); }
// A shuffle of a value of any number of words.
template <class T> DEVICE T from_lane(T value, u32 other) {
  auto words = bit_cast<Bits<T>>(value);
#pragma unroll
  for (u32& word : words.at) word = ptx::shuffle(word, other);
  return bit_cast<T>(words);
}

DEVICE u64 address_of(const Matrix& matrix, const Batch& batch, int row, int column) {
  u64 address = matrix.address + row * matrix.row_stride + column * matrix.column_stride;
#pragma unroll
  for (int i = 0; i < Scheduling::BATCH_RANK; ++i) address += batch[i] * matrix.batch_stride[i];
  return address;
}

// A tensor map has one entry along an axis that is broadcast.
DEVICE Vector<int, 2 + Scheduling::BATCH_RANK> box_at(const Matrix& matrix, const Batch& batch, int inner, int outer) {
  Vector<int, 2 + Scheduling::BATCH_RANK> at = {inner, outer};
#pragma unroll
  for (int i = 0; i < Scheduling::BATCH_RANK; ++i) at[2 + i] = matrix.batch_stride[i] ? batch[i] : 0;
  return at;
}

// A work item's K range, in steps of Tile::K. Where that range starts anywhere, the first step is
// cut short so that the others start on a multiple of Scheduling::K_ALIGNMENT.
struct Steps {
  int origin, k_begin, k_end, count;

  DEVICE Steps(const Work& work)
      : origin(work.k_begin / Scheduling::K_ALIGNMENT * Scheduling::K_ALIGNMENT),
        k_begin(work.k_begin),
        k_end(work.k_end),
        count(k_begin < k_end ? ceil_div(k_end - origin, Tile::K) : 0) {}
  DEVICE int begin(int step) const {
    return Scheduling::K_ALIGNMENT == 1 ? origin + step * Tile::K : max_of(origin + step * Tile::K, k_begin);
  }
  DEVICE int length(int step) const { return min_of(origin + (step + 1) * Tile::K, k_end) - begin(step); }
};
