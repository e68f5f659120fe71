// The kernel of the mma and simt mainloops. Where several blocks share a multiprocessor, one's
// epilogue hides behind another's mainloop.

#include <Scheduler>

#include "mainloops/multistage/pipeline.cuh"

KERNEL(Params) {
  constexpr u32 WARPS = Block::THREADS / WARP;
  const Mainloop mainloop;
  ptx::await_previous_kernel();
  Scheduler scheduler(params);
  for (Work work; scheduler.next(work);) {
    prefetch_arguments<Block::THREADS>(params, work, ptx::thread());
    Accumulators accumulators = mainloop.sum(params, work);
    if (!combine<C::Element, WARPS, WARPS>(params, ptx::thread() / WARP, accumulators)) break;
    store_tile(params, work, mainloop.origin(), accumulators);
  }
}
