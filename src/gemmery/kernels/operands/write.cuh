// The packing kernel's plain writer. A writer puts one run of elements, whose place is `target`, into the packed
// matrix.

#include <Params>

template <class Run> DEVICE void write_run(const Params&, u64 target, const Run& run) {
  ptx::store_global(target, run);
}
