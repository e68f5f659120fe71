// How split-K and stream-K cut up the work. cut.py chooses the numbers.
//
// The first `whole_tiles` tiles are not split. The K steps of the others are laid end to end, and
// each `run_steps` of them are cut evenly into `run_spans` spans. For split-K a run is one tile. For
// stream-K it is all of them, so a span may end one tile and begin the next.

#include <Params>

DEVICE u32 span_begin(const Split& split, u32 span) {
  const u32 within = span % split.run_spans;
  return span / split.run_spans * split.run_steps + within * (split.run_steps / split.run_spans) +
         min_of(within, split.run_steps % split.run_spans);
}

DEVICE u32 span_holding(const Split& split, u32 step) {
  const u32 within = step % split.run_steps, size = split.run_steps / split.run_spans,
            longer = split.run_steps % split.run_spans;
  return step / split.run_steps * split.run_spans +
         (within < longer * (size + 1) ? within / (size + 1) : (within - longer) / size);
}

// Each meeting of a span with a split tile has a slot of its own, with a part for each block of the cluster.
DEVICE int slot_of(const Split& split, u32 span, u32 tile) { return span + tile - span / split.run_spans; }
