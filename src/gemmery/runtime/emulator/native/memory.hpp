// Global and shared memory, and the checks on every access to them.
//
// Shared memory starts poisoned: 0xff is NaN in f64, f32, both 16-bit types and NVIDIA's fp8 formats.

class Memory : public Threads {
 protected:
  static constexpr u8 POISON = 0xff;

  struct SharedMemory {
    std::vector<u8> bytes;
    // For each 16 bytes, how many proxy fences it takes for the last ordinary store there to show.
    std::vector<u32> visible_at;
    std::vector<bool> fetched;  // Whether TMA wrote them last.
    u32 fences = 0;
  };
  std::vector<SharedMemory> memories;

  Memory(Launch& launch, u32 cluster)
      : Threads(launch, cluster),
        memories(launch.cluster,
                 {std::vector<u8>(launch.shared_bytes, POISON), std::vector<u32>(launch.shared_bytes / 16 + 1),
                  std::vector<bool>(launch.shared_bytes / 16 + 1)}) {}

  static u32 local(u32 address) { return address % (1 << RANK_SHIFT); }
  static u32 piece_of(u32 address) { return (local(address) - SHARED_BASE) / 16; }

  // The place in block `rank` that matches an address in the thread's own block.
  u8* shared_in(u32 rank, u32 address, u32 bytes, u32 alignment) {
    if (address >> RANK_SHIFT != current->rank)
      fail("shared address 0x%x belongs to another block of the cluster", address);
    address = local(address);
    if (rank >= launch.cluster) fail("reaches block %u of a cluster of %llu", rank, launch.cluster);
    if (!groups[rank].live)
      fail("reaches shared address 0x%x of block %u, which has exited", address, first_block + rank);
    if (address < SHARED_BASE || u64(address) + bytes > SHARED_BASE + launch.shared_bytes)
      fail("%u bytes at shared address 0x%x are outside the block's %llu", bytes, address, launch.shared_bytes);
    if (address % alignment) fail("shared address 0x%x is misaligned: it must be a multiple of %u", address, alignment);
    return &memories[rank].bytes[address - SHARED_BASE];
  }

  // 16 bytes, as TMA or wgmma reads them.
  const u8* read_async(u32 address, const char* reader) {
    const u8* bytes = shared_in(current->rank, address, 16, 16);
    const SharedMemory& memory = memories[current->rank];
    if (memory.visible_at[piece_of(address)] > memory.fences)
      fail("%s reads shared address 0x%x with no proxy fence since threads wrote it", reader, address);
    return bytes;
  }

  // The 16-byte pieces of a line are permuted by the address bits just above 128 bytes.
  static u32 swizzled(u32 address, u32 width) { return width ? address ^ (address >> 7) % (width / 16) << 4 : address; }

 public:
  void* global(u64 address, u32 bytes, u32 alignment, bool writing) override {
    const char* access = writing ? "store" : "load";
    if (launch.arch >= 90 && !current->awaited_previous_kernel)
      fail("a %s at 0x%llx comes before the wait for the previous kernel", access, address);
    if (address % alignment)
      fail("a %s at global address 0x%llx is misaligned: it must be a multiple of %u", access, address, alignment);
    // Regions are sorted and disjoint among those of one kind, the writable ones last.
    const Region* end = launch.regions + launch.region_count;
    const Region* after = std::partition_point(launch.regions, end, [&](const Region& region) {
      return region.writable != u64(writing) ? region.writable < u64(writing) : region.begin <= address;
    });
    if (after == launch.regions || after[-1].writable != u64(writing) || address + bytes > after[-1].end ||
        address + bytes < address)
      fail("a %s of %u bytes at global address 0x%llx is outside the %s", access, bytes, address,
           writing ? "outputs" : "operands");
    return reinterpret_cast<void*>(address);
  }

  void* shared(u32 address, u32 bytes, u32 alignment, bool writing) override {
    u8* place = shared_in(current->rank, address, bytes, alignment);
    SharedMemory& memory = memories[current->rank];
    for (u32 done = 0; writing && done < bytes; done += 16) {
      memory.visible_at[piece_of(address + done)] = memory.fences + 1;
      memory.fetched[piece_of(address + done)] = false;
    }
    if (!writing && memory.fetched[piece_of(address)]) current->unfinished_read = address;
    return place;
  }

  void fence_async() override {
    ++memories[current->rank].fences;
    current->unfinished_read = 0;
  }
};
