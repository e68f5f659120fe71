// Doubles the ends of ragged groups of K. One that is out of range stays so.

#include <Block>

#include "schedulers/ends.cuh"

KERNEL(Params) {
  const u32 group = ptx::block() * Block::THREADS + ptx::thread();
  ptx::await_previous_kernel();
  if (group < params.ends.count)
    ptx::store_global(params.target + u64(group) * 8, 2 * min_of(max_of(end_of(params.ends, group), -1ll), 1ll << 32));
}
