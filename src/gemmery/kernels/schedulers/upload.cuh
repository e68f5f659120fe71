// Writes a piece of a host table into the workspace. The piece travels by value, among the kernel's
// parameters, because a captured graph would read a copy's host memory again on every replay.

#include <Block>
#include <Params>

KERNEL(Params) {
  using Piece = Vector<u64, 2>;
  const u32 index = 2 * (ptx::block() * Block::THREADS + ptx::thread());
  const Piece piece = index < params.count ? Piece{params.words[index], params.words[index + 1]} : Piece{};
  ptx::await_previous_kernel();
  if (index < params.count) ptx::store_global(params.target + 8 * index, piece);
}
