// Runs one cluster's threads as fibers, in an order drawn from the seed, and synchronises them.
//
// A warp runs for a burst of random length, so that one warp can get far ahead of another.
// Asynchronous operations are events that complete between bursts, late and in any order.

struct Region {
  u64 begin, end, writable;
};

// backend.py packs this.
struct Launch {
  void (*enter)(Machine*, const void*);
  const void* params;
  const Region* regions;
  u64 region_count, seed, arch, blocks, threads, cluster, shared_bytes;
  char error[1024];
};

class Threads : public Machine {
 protected:
  struct Fiber {
    void* stack;
    u32 rank, thread;
    bool done = false, awaited_previous_kernel = false;
    const char* waiting_at = nullptr;
    u32 waiting_on = 0;
    u32 unfinished_read = 0;  // Of shared memory that TMA wrote.
  };
  using Waiters = std::vector<Fiber*>;
  struct Warp {
    Waiters ready, waiters;
    const char* collective = nullptr;
    void* lanes[32];
  };
  struct Group {
    u32 live;
    std::map<u32, Waiters> barriers;
  };

  Launch& launch;
  const u32 first_block;
  std::mt19937_64 random;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<Group> groups;  // Each block, and then the cluster.
  std::vector<std::function<void()>> events;
  Fiber* current = nullptr;  // Or the thread that started the event that is completing.

  Threads(Launch& launch, u32 cluster)
      : launch(launch),
        first_block(cluster * launch.cluster),
        random(launch.seed * 1000003 + cluster),
        fibers(launch.cluster * launch.threads),
        warps(fibers.size() / 32),
        groups(launch.cluster, {u32(launch.threads), {}}) {
    groups.push_back({u32(fibers.size()), {}});
    blocks = launch.blocks;
    cluster_blocks = launch.cluster;
  }

  size_t index() const { return current - fibers.data(); }
  Warp& warp() { return warps[index() / 32]; }

  // Abandons the launch. Events run on a fiber too, so there is always a stack to leave.
  [[noreturn]] __attribute__((format(printf, 2, 3))) void fail(const char* format, ...) {
    const int used = snprintf(launch.error, sizeof launch.error, "block %u, thread %u: ", first_block + current->rank,
                              current->thread);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch.error + used, sizeof launch.error - used, format, arguments);
    va_end(arguments);
    void* abandoned;
    switch_stack(&abandoned, host_stack);
    __builtin_unreachable();
  }

  void sleep(Waiters& waiters, const char* where, u32 which) {
    current->waiting_at = where;
    current->waiting_on = which;
    waiters.push_back(current);
    switch_stack(&current->stack, director_stack);
  }
  void wake(Waiters& waiters) {
    for (Fiber* fiber : waiters) warps[(fiber - fibers.data()) / 32].ready.push_back(fiber);
    waiters.clear();
  }
  template <class Event> void later(Event event) {
    events.push_back([this, event, issuer = current] {
      current = issuer;
      event();
    });
  }

  // All 32 lanes meet, and the last to arrive does the work, with every lane's `mine` at hand.
  template <class Lane, class Work> void collectively(const char* what, Lane& mine, Work work) {
    Warp& own = warp();
    if (!own.waiters.empty() && strcmp(own.collective, what))
      fail("reached %s while other lanes of its warp are at %s", what, own.collective);
    own.collective = what;
    own.lanes[current->thread % 32] = &mine;
    if (own.waiters.size() < 31) return sleep(own.waiters, what, current->thread / 32);
    work([&](int lane) -> Lane& { return *static_cast<Lane*>(own.lanes[lane]); });
    wake(own.waiters);
  }

  virtual void thread_exits() {}

 public:
  void sync_warp() override {
    int nothing;
    collectively("a sync of warp", nothing, [](auto) {});
  }
  u32 shuffle(u32 value, u32 lane) override {
    struct {
      u32 value, source, result;
    } mine = {value, lane % 32, 0};
    collectively("a shuffle in warp", mine, [](auto lanes) {
      for (int i = 0; i < 32; ++i) lanes(i).result = lanes(lanes(i).source).value;
    });
    return mine.result;
  }
  u32 ballot(bool vote) override {
    u32 mine = vote;
    collectively("a ballot in warp", mine, [](auto lanes) {
      u32 votes = 0;
      for (int i = 0; i < 32; ++i) votes |= lanes(i) << i;
      for (int i = 0; i < 32; ++i) lanes(i) = votes;
    });
    return mine;
  }
  void sync_named(u32 name, u32 threads) override {
    if (name > 15 || threads % 32)
      fail("barrier %u for %u threads: names go up to 15, and count whole warps", name, threads);
    meet(groups[current->rank], "block barrier", name, threads);
  }
  void sync_cluster() override {
    require_arch(90, "a cluster barrier");
    meet(groups.back(), "cluster barrier", 0, 0);
  }
  void await_previous_kernel() override { current->awaited_previous_kernel = true; }
  void require_arch(u32 least, const char* what) override {
    if (launch.arch < least) fail("%s needs sm_%u, and this is sm_%llu", what, least, launch.arch);
  }

  void run() {
    running = this;
    for (size_t i = 0; i <= fibers.size(); ++i) {
      void* stack = prepare_stack(i, i < fibers.size() ? start_thread : start_director);
      if (!stack)
        return void(snprintf(launch.error, sizeof launch.error, "the host has no memory for its threads' stacks"));
      if (i == fibers.size()) return switch_stack(&host_stack, stack);
      fibers[i] = {stack, u32(i / launch.threads), u32(i % launch.threads)};
      warps[i / 32].ready.push_back(&fibers[i]);
    }
  }

 private:
  static inline Threads* running;
  void *host_stack, *director_stack;

  // With no count, a barrier waits for every thread that has not exited.
  void meet(Group& group, const char* what, u32 name, u32 threads) {
    Waiters& waiters = group.barriers[name];
    if (waiters.size() + 1 < (threads ? threads : group.live)) sleep(waiters, what, name);
    else wake(waiters);
  }

  static void start_thread() {
    Threads& self = *running;
    self.launch.enter(&self, self.launch.params);
    self.thread_exits();
    self.current->done = true;
    for (Group* group : {&self.groups[self.current->rank], &self.groups.back()})
      if (--group->live == group->barriers[0].size()) self.wake(group->barriers[0]);
    switch_stack(&self.current->stack, self.director_stack);
  }

  static void start_director() {
    running->direct();
    switch_stack(&running->director_stack, running->host_stack);
  }

  template <class T> T take_any(std::vector<T>& items) {
    std::swap(items[random() % items.size()], items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }

  void direct() {
    // One warp, or one block, lags: it runs only when nothing else can.
    const size_t lag_unit = launch.seed % 2 ? launch.threads / 32 : 1, lagging = random() % (warps.size() / lag_unit);
    for (;;) {
      Warp* chosen = nullptr;
      for (size_t i = 0, first = random() % warps.size(); i < warps.size(); ++i) {
        const size_t candidate = (first + i) % warps.size();
        if (warps[candidate].ready.empty()) continue;
        chosen = &warps[candidate];
        if (candidate / lag_unit != lagging) break;
      }
      if (!events.empty() && (!chosen || random() % 4 == 0)) take_any(events)();
      else if (!chosen) break;
      for (u32 burst = 1 << random() % 11; chosen && burst && !chosen->ready.empty(); --burst) {
        current = take_any(chosen->ready);
        thread = current->thread;
        rank = current->rank;
        block = first_block + rank;
        switch_stack(&director_stack, current->stack);
      }
    }
    if (groups.back().live) report_deadlock();
  }

  void report_deadlock() {
    char waits[800] = "";
    const Fiber* previous = nullptr;
    for (Fiber& fiber : fibers) {
      if (fiber.done) continue;
      if (!previous) current = &fiber;
      if (!previous || previous->rank != fiber.rank || previous->waiting_at != fiber.waiting_at ||
          previous->waiting_on != fiber.waiting_on)
        snprintf(waits + strlen(waits), sizeof waits - strlen(waits),
                 "\n  block %u, from thread %u on: waiting at %s 0x%x", first_block + fiber.rank, fiber.thread,
                 fiber.waiting_at, fiber.waiting_on);
      previous = &fiber;
    }
    fail("deadlock%s", waits);
  }
};
