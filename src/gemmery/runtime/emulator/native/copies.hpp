// Asynchronous copies: cp.async, and TMA's tensor loads and stores.
//
// A load poisons its target when it is issued and fills it late, and a store reads its source late.
// So a missing wait on either side of a buffer gives a wrong result.

// What limits.py writes in place of the driver's opaque encoding.
struct MapFields {
  u64 address, extents[5], strides[5];
  u16 box[5];
  u8 rank, element_bytes, swizzle, rounds_to_tf32;
};

class Copies : public Barriers {
  struct ThreadCopy {
    u32 to, bytes, valid, group;
    const void* from;
  };
  struct Box {
    MapFields map;
    int at[5];
    u32 address, group;
    bool done;
  };
  struct Pending {
    std::vector<ThreadCopy> copies;
    std::deque<std::shared_ptr<Box>> stores;
    u32 copy_groups = 0, store_groups = 0;
  };
  std::vector<Pending> pending;

  void land(const ThreadCopy& copy) {
    void* to = shared(copy.to, copy.bytes, copy.bytes, true);
    memset(to, 0, copy.bytes);
    if (copy.valid) memcpy(to, copy.from, copy.valid);
  }

  Box checked_box(u32 address, const void* map, const int* at, int rank) {
    require_arch(90, "TMA");
    Box box = {*static_cast<const MapFields*>(map), {}, address, 0, false};
    if (box.map.rank != rank) fail("a tensor copy has %d coordinates, but its map has rank %d", rank, box.map.rank);
    std::copy_n(at, rank, box.at);
    if (i64(at[0]) * box.map.element_bytes % 16)
      fail("a tensor copy's inner coordinate, %d, is not 16-byte aligned", at[0]);
    shared_in(current->rank, address, box_bytes(box), 128);
    return box;
  }

  static u32 box_bytes(const Box& box) {
    u32 bytes = box.map.element_bytes;
    for (int axis = 0; axis < box.map.rank; ++axis) bytes *= box.map.box[axis];
    return bytes;
  }

  // Visits each 16 bytes of a box: their shared address, their global one, and how many are inside the tensor.
  template <class Visit> static void each_piece(const Box& box, Visit visit) {
    const MapFields& map = box.map;
    const u32 line_bytes = map.box[0] * map.element_bytes, pitch = map.swizzle ? map.swizzle : line_bytes;
    for (u32 line = 0; line < box_bytes(box) / line_bytes; ++line) {
      u64 address = map.address;
      bool inside = true;
      for (u32 axis = 1, rest = line; axis < map.rank; rest /= map.box[axis++]) {
        const i64 index = i64(box.at[axis]) + rest % map.box[axis];
        inside = inside && index >= 0 && u64(index) < map.extents[axis];
        address += index * map.strides[axis];
      }
      for (u32 along = 0; along < line_bytes; along += 16) {
        const i64 offset = i64(box.at[0]) * map.element_bytes + along,
                  left = map.extents[0] * map.element_bytes - offset;
        visit(swizzled(box.address + line * pitch + along, map.swizzle), address + offset,
              inside && offset >= 0 ? std::clamp<i64>(left, 0, 16) : 0);
      }
    }
  }

  static void round_to_tf32(u8* piece) {
    for (u32 word, at = 0; at < 16; at += 4) {
      memcpy(&word, piece + at, 4);
      word = (word << 1 > 0xff000000 ? word | 0x400000 : word + 0xfff + (word >> 13 & 1)) >> 13 << 13;
      memcpy(piece + at, &word, 4);
    }
  }

  // The hardware clips a store only to whole pieces.
  void land(Box& store) {
    if (store.done) return;
    store.done = true;
    each_piece(store, [&](u32 from, u64 to, i64 valid) {
      if (valid) memcpy(global(to, 16, 16, true), read_async(from, "a tensor store"), 16);
    });
  }

 protected:
  Copies(Launch& launch, u32 cluster) : Barriers(launch, cluster), pending(fibers.size()) {}

  void thread_exits() override {
    if (!pending[index()].stores.empty())
      fail("exits before its tensor store has read shared address 0x%x", pending[index()].stores[0]->address);
  }

 public:
  void copy_async(u32 to, u64 from, u32 bytes, u32 valid) override {
    require_arch(80, "cp.async");
    if ((bytes != 4 && bytes != 8 && bytes != 16) || valid > bytes)
      fail("cp.async cannot copy %u of %u bytes", valid, bytes);
    memset(shared(to, bytes, bytes, true), POISON, bytes);
    Pending& own = pending[index()];
    own.copies.push_back({to, bytes, valid, own.copy_groups, valid ? global(from, valid, bytes, false) : nullptr});
  }
  void commit_copies() override { ++pending[index()].copy_groups; }
  void wait_copies(u32 allowed) override {
    Pending& own = pending[index()];
    auto copy = own.copies.begin();
    for (; copy != own.copies.end() && copy->group + allowed < own.copy_groups; ++copy) land(*copy);
    own.copies.erase(own.copies.begin(), copy);
  }
  void arrive_after_copies(u32 barrier) override {
    later([this, barrier, copies = std::move(pending[index()].copies)] {
      for (const ThreadCopy& copy : copies) land(copy);
      update(current->rank, barrier, 1, 0);
    });
    pending[index()].copies.clear();
  }

  void load_box(u32 address, const void* map, const int* at, int rank, u32 barrier, u32 mask) override {
    const Box box = checked_box(address, map, at, rank);
    for (u32 block = 0; block < 16; ++block) {
      if (mask ? !(mask >> block & 1) : block != current->rank) continue;
      each_piece(box, [&](u32 to, u64, i64) { memset(shared_in(block, to, 16, 16), POISON, 16); });
      later([this, box, block, barrier] {
        each_piece(box, [&](u32 to, u64 from, i64 valid) {
          u8* piece = static_cast<u8*>(memset(shared_in(block, to, 16, 16), 0, 16));
          if (valid) memcpy(piece, global(from, valid, 16, false), valid);
          if (box.map.rounds_to_tf32) round_to_tf32(piece);
          memories[block].visible_at[piece_of(to)] = 0;
          memories[block].fetched[piece_of(to)] = true;
        });
        update(block, barrier, 0, -i64(box_bytes(box)));
      });
    }
  }

  void store_box(u32 address, const void* map, const int* at, int rank) override {
    if (*std::min_element(at, at + rank) < 0) fail("a tensor store has a negative coordinate");
    Pending& own = pending[index()];
    own.stores.push_back(std::make_shared<Box>(checked_box(address, map, at, rank)));
    own.stores.back()->group = own.store_groups;
    if (random() % 2) later([this, store = own.stores.back()] { land(*store); });
  }
  void commit_stores() override { ++pending[index()].store_groups; }
  void wait_stores(u32 allowed) override {
    Pending& own = pending[index()];
    for (; !own.stores.empty() && own.stores[0]->group + allowed < own.store_groups; own.stores.pop_front())
      land(*own.stores[0]);
  }
};
