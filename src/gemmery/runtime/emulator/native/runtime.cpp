// Runs a launch, one cluster at a time, in an order drawn from the seed. A fault is left in `error`.
//
// Clusters never overlap, so a block that waits for another cluster is reported as a deadlock.

extern "C" void gemmery_launch(Launch* launch) {
  std::vector<u32> order(launch->blocks / launch->cluster);
  std::mt19937_64 random(launch->seed);
  for (u32 i = 0; i < order.size(); ++i) {
    order[i] = i;
    std::swap(order[i], order[random() % (i + 1)]);
  }
  for (size_t i = 0; i < order.size() && !launch->error[0]; ++i) TensorCores(*launch, order[i]).run();
}
