// What one lane holds of an operand in one K step: COUNT rows by DEPTH of K, straight from global memory.
//
// Along each axis lanes take turns, with a run of adjacent elements each, so that a warp's loads are coalesced.

#include <Pipeline>

#include "work.cuh"

template <class Operand> struct Patch {
  using Source = typename Operand::Source;
  static constexpr bool K_MAJOR = Operand::SOURCE_K_MAJOR;
  static constexpr int COUNT = Operand::COUNT, DEPTH = Pipeline::DEPTH, VECTOR = Operand::VECTOR;
  static constexpr int LINES = K_MAJOR ? COUNT : DEPTH, ACROSS = (K_MAJOR ? DEPTH : COUNT) / VECTOR;
  using Run = Vector<Source, VECTOR>;
  Bits<Run> runs[LINES][ACROSS];

  // Of the lane's ith row and its jth K, from its first.
  static constexpr int row(int i) { return i / Operand::RUN * Operand::RUN * Operand::LANES + i % Operand::RUN; }
  static constexpr int k(int j) {
    return j / Pipeline::K_RUN * Pipeline::K_RUN * Pipeline::K_LANES + j % Pipeline::K_RUN;
  }

  // Elements past `rows` or `depth` are zeros.
  DEVICE void load(const Matrix& matrix, u64 address, int rows, int depth, const typename Operand::Number* numbers) {
    const i64 pitch = K_MAJOR ? matrix.row_stride : matrix.column_stride;
    const i64 step = Operand::CONTIGUOUS ? sizeof(Source) : K_MAJOR ? matrix.column_stride : matrix.row_stride;
    auto down = [](int line) { return K_MAJOR ? row(line) : k(line); };
    auto along = [](int run) { return K_MAJOR ? k(run * VECTOR) : row(run * VECTOR); };
    auto valid = [&](int line, int run) {
      return down(line) < (K_MAJOR ? rows : depth) && along(run) < (K_MAJOR ? depth : rows);
    };
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      if (line > 0) address += (down(line) - down(line - 1)) * pitch;
#pragma unroll
      for (int run = 0; run < ACROSS; ++run) {
        runs[line][run] = {};
        if (valid(line, run)) runs[line][run] = ptx::load_global<Bits<Run>>(address + along(run) * step);
      }
    }
    if constexpr (Operand::MAPPED) {
#pragma unroll
      for (int i = 0; i < LINES * ACROSS; ++i) {
        Run run = bit_cast<Run>(runs[i / ACROSS][i % ACROSS]);
#pragma unroll
        for (Source& x : run.at) x = Operand::map(numbers, x);
        if (valid(i / ACROSS, i % ACROSS)) runs[i / ACROSS][i % ACROSS] = bit_cast<Bits<Run>>(run);
      }
    }
  }

  // The run that holds row i at K j, and where in it.
  DEVICE Run run(int i, int j) const { return bit_cast<Run>(K_MAJOR ? runs[i][j / VECTOR] : runs[j][i / VECTOR]); }
  static constexpr int within(int i, int j) { return (K_MAJOR ? j : i) % VECTOR; }
};
