"""Hopper's warp-specialised mainloop: load warps feed math warps through TMA and a ring of barriers."""
