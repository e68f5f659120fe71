// mbarriers. A phase ends when every expected thread has arrived and every expected byte has landed.

class Barriers : public Memory {
 protected:
  struct Barrier {
    int count, pending;
    i64 bytes;
    u32 phase;
    Waiters waiters;
  };

  using Memory::Memory;

  Barrier& barrier_in(u32 rank, u32 address) {
    shared_in(rank, address, 8, 8);
    const auto found = barriers.find({rank, local(address)});
    if (found == barriers.end()) fail("mbarrier 0x%x of block %u was never initialised", address, first_block + rank);
    return found->second;
  }

  void update(u32 rank, u32 address, int arrivals, i64 bytes) {
    Barrier& barrier = barrier_in(rank, address);
    barrier.pending -= arrivals;
    barrier.bytes += bytes;
    if (barrier.pending < 0)
      fail("mbarrier 0x%x of block %u gets more than %d arrivals in one phase", address, first_block + rank,
           barrier.count);
    if (barrier.pending || barrier.bytes) return;
    barrier.pending = barrier.count;
    barrier.phase ^= 1;
    wake(barrier.waiters);
  }

 public:
  void barrier_init(u32 address, u32 count) override {
    require_arch(80, "an mbarrier");
    shared_in(current->rank, address, 8, 8);
    barriers[{current->rank, local(address)}] = {int(count), int(count), 0, 0, {}};
  }

  void arrive(u32 address, int rank, u32 expected_bytes) override {
    if (expected_bytes || rank >= 0) require_arch(90, "an mbarrier with a byte count, or in another block");
    if (current->unfinished_read)
      fail("arrives at an mbarrier with no proxy fence since it read shared address 0x%x, which TMA may overwrite",
           current->unfinished_read);
    update(rank < 0 ? current->rank : rank, address, 1, expected_bytes);
  }

  void send(u32 address, const void* bytes, u32 barrier, u32 rank) override {
    require_arch(90, "distributed shared memory");
    barrier_in(rank, barrier);
    memset(shared_in(rank, address, 16, 16), POISON, 16);
    later([=, sent = std::string(static_cast<const char*>(bytes), 16)] {
      memcpy(shared_in(rank, address, 16, 16), sent.data(), 16);
      update(rank, barrier, 0, -16);
    });
  }

  // As on the hardware, a thread that looks only after two phases have ended misses both.
  void wait(u32 address, u32 parity) override {
    Barrier& barrier = barrier_in(current->rank, address);
    while (barrier.phase == parity) sleep(barrier.waiters, "mbarrier", address);
  }

 private:
  std::map<std::pair<u32, u32>, Barrier> barriers;
};
