// The hooks of a sink that keeps nothing from one result to the next. Their windows start at the thread's first
// element.

#include "epilogue/window.cuh"

struct Stateless {
  static constexpr bool SPANS_WARPS = false;  // Whether it needs the pieces of a warpgroup as one block.

  DEVICE Stateless(const Work&) {}

  // A warp is past its piece at `row`, which ends at column `end` of the warp's own window, and may lie outside.
  DEVICE void end_piece(const Window&, int row, int end) {}
  // A warp has offered all of the rows that its threads hold at `row`.
  DEVICE void end_rows(const Window&, int row) {}
  // The team has offered all its runs, from LANES lanes of each of WARPS warps. If those are several, shared memory is
  // free.
  template <u32 LANES, u32 WARPS> DEVICE void end_tile(const Window&) {}
};
