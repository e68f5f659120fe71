// Decodes a thread's words of 4-bit codes, as problem/coding.py lays them out, with any format's `Group`.

#include <Group>

#include "schedulers/order.cuh"

// GROUPS groups share the COUNT words evenly.
template <int COUNT, int GROUPS>
DEVICE void decode_words(const u32* words, const Group (&groups)[GROUPS], Fragment (&fragments)[COUNT]) {
  bool plain = true;
#pragma unroll
  for (const Group& group : groups) plain &= group.is_plain();
  if (__builtin_expect(plain, true)) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      fragments[i / 4][i % 4] = groups[i / 4 * GROUPS / COUNT].quick(words[i / 4], i % 4);
  } else {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      fragments[i / 4][i % 4] = groups[i / 4 * GROUPS / COUNT].careful(words[i / 4], i % 4);
  }
}

// Where in a band the record for column k lies.
DEVICE u32 record_offset(const Records& records, u32 k) { return divide(k, records.group) * Decoding::RECORD_BYTES; }
