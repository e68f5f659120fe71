// Where a thread's accumulators lie in a tile that several warps share.

// Its warp's group of rows and slab along K, and its own first row and column in those.
struct Origin {
  u32 group, slab, row, column;
};
