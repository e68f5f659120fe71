// The kernel of the mma and simt mainloops. Where several blocks share a multiprocessor, one's
// epilogue hides behind another's mainloop.

KERNEL(Params) {
  const Mainloop mainloop;
  ptx::await_previous_kernel();
  Scheduler scheduler(params);
  for (Work work; scheduler.next(work);) {
    prefetch_arguments<THREADS>(params, work, ptx::thread());
    Sums sums = mainloop.sum(params, work);
    store_mapped(params, work, mainloop, sums);
  }
}
