// Reads an operand in runs along K, straight into registers: with any strides, gathered, mapped and widened.
//
// The operand is `problem.a`, of m by k elements. Runs::ROW_LANES lanes of a warp stand on adjacent rows, so that each
// load takes whole sectors whichever axis is contiguous.

#include <Block>
#include <Runs>

#include "schedulers/order.cuh"

using Real = Runs::Real;
using Value = Vector<Real, Runs::PARTS>;
using Run = Vector<Value, Runs::LENGTH>;
constexpr int K_LANES = WARP / Runs::ROW_LANES;

// Where a thread's first run starts in its block's tile.
DEVICE int own_row() { return ptx::thread() / WARP * Runs::ROW_LANES + lane() % Runs::ROW_LANES; }
DEVICE int own_k() { return lane() / Runs::ROW_LANES * Runs::LENGTH; }

// Replaces a position along the gathered axis by its index, and says whether that is in range.
template <class Problem> DEVICE bool pick(const Problem& problem, int& position) {
  const auto& gather = problem.gathers[0];
  const auto index = ptx::load_global<Runs::Index>(gather.address + position * gather.stride);
  position = int(index);
  return index >= 0 && index < gather.bound;
}

// With zeros outside the operand.
template <class Own = Runs> DEVICE Run read_run(const Params& params, const Batch& batch, int row, int k) {
  using Stored = Vector<typename Own::Source, Own::SOURCE_PARTS>;
  using Piece = Vector<Stored, Own::VECTOR>;
  constexpr int PIECES = Own::LENGTH / Own::VECTOR;
  const Problem& problem = params.problem;
  bool has_row = row < problem.m;
  if constexpr (Own::GATHERS_ROWS) has_row = has_row && pick(problem, row);
  const u64 line = address_of(problem.a, batch, row, 0);
  const i64 stride = Own::CONTIGUOUS ? sizeof(Stored) : problem.a.column_stride;

  Bits<Piece> pieces[PIECES] = {};
  bool valid[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    int column = k + i * Own::VECTOR;
    valid[i] = has_row && column < problem.k;
    if constexpr (Own::GATHERS_K) valid[i] = valid[i] && pick(problem, column);
    if (valid[i]) pieces[i] = ptx::load_global<Bits<Piece>>(line + column * stride);
  }
  Run run = {};
#pragma unroll
  for (int i = 0; i < Own::LENGTH; ++i) {
    Stored stored = bit_cast<Piece>(pieces[i / Own::VECTOR])[i % Own::VECTOR];
    if constexpr (Own::MAPPED)
      if (valid[i / Own::VECTOR])
        stored =
            convert_all<typename Own::Source>(Own::map(params.numbers, convert_all<typename Own::Compute>(stored)));
#pragma unroll
    for (int part = 0; part < Own::SOURCE_PARTS; ++part) run[i][part] = convert<Real>(stored[part]);
  }
  return run;
}

// The power of two by which a row is scaled. `problem.arrays[0]` holds its reciprocal.
DEVICE Real scale_of(const Problem& problem, const Batch& batch, int row) {
  if (row >= problem.m) return 0;
  const Real reciprocal = ptx::load_global<Real>(address_of(problem.arrays[0], batch, row, 0));
  using Word = Bits<Real>;
  Word bits = bit_cast<Word>(reciprocal);
  constexpr int TOP = sizeof(Real) / 4 - 1;
  bits[TOP] = 2 * bit_cast<Word>(Real(1))[TOP] - bits[TOP];
  return bit_cast<Real>(bits);
}
