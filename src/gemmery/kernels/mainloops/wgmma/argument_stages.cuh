// Full-matrix arguments travel through the ring, in the stages that follow a tile's last K step. A stage holds the
// boxes of STAGE_PIECES pieces for each warpgroup.
//
// Every tile takes the same number of stages, wherever it lies, so that a cluster's rings stay in step. Boxes that lie
// wholly outside are not fetched, and their results are never stored.

#include "epilogue/argument_boxes.cuh"
#include "mainloops/ring.cuh"

struct ArgumentStages {
  static constexpr u32 GROUPS = Pipeline::TILE_WARPS / 4, ACROSS = ceil_div(Tile::N, Store::PIECE);
  static constexpr u32 PIECES = Pipeline::M_BLOCKS * ACROSS, STAGE_PIECES = Pipeline::STAGE_PIECES;
  static constexpr u32 COUNT = Store::BOXED ? ceil_div(PIECES, STAGE_PIECES) : 0;
  Ring& ring;
  u32 group;

  // An argument that must not be read has no address, and counts as zeros.
  static DEVICE bool any_unread(const Work& work) {
    bool found = false;
    each_boxed(work, [&](auto, const Matrix& matrix) { found |= !matrix.address; });
    return found;
  }

  // One thread fills the stage that starts with the piece `first`, and arrives at its barrier.
  static DEVICE void fetch(const Params& params, const Work& work, const Ring& ring, u32 first) {
    auto each_share = [&](auto visit) {
#pragma unroll 1
      for (u32 i = 0; i < min_of(STAGE_PIECES, PIECES - first) * GROUPS; ++i) {
        const u32 piece = first + i / GROUPS;
        const int row = work.m + (i % GROUPS * Pipeline::M_BLOCKS + piece / ACROSS) * BOX_ROWS;
        const int column = work.n + piece % ACROSS * Store::PIECE;
        if (row >= work.m_end || column >= work.problem->n) continue;
        each_boxed(work, [&](auto boxes, const Matrix& matrix) {
          if (matrix.address) visit(boxes, ring.tiles() + i * Store::BOX_BYTES, row, column);
        });
      }
    };
    u32 bytes = 0;
    each_share([&](auto boxes, u32, int, int) { bytes += boxes.BYTES; });
    ptx::arrive_expecting(ring.full(), bytes);
    each_share(
        [&](auto boxes, u32 to, int row, int column) { boxes.fetch(params, work, to, row, column, ring.full()); });
  }

  // Shows `use` the address of this warpgroup's boxes of piece I. Every math warp must call it for each piece in turn.
  template <int I, class Use> DEVICE void with_piece(Use use) {
    if constexpr (COUNT > 0 && I % STAGE_PIECES == 0) ptx::wait(ring.full(), ring.phase);
    use(ring.tiles() + (I % STAGE_PIECES * GROUPS + group) * Store::BOX_BYTES);
    if constexpr (COUNT > 0 && ((I + 1) % STAGE_PIECES == 0 || I + 1 == PIECES)) {
      ptx::fence_async();
      ptx::sync_warp();  // One lane speaks for what all have read.
      ring.release();
      ring.advance();
    }
  }
};
