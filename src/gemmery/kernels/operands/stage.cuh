// Fills a pipeline stage with one K step of A and of each B, using COPIERS ordinary threads.

#include <A>
#include <B>
#include <Operands>

#include "operands/copy.cuh"

template <int COPIERS> struct StageCopier {
  Copier<A, COPIERS> a;
  Copier<B, COPIERS> b[Operands::BS];

  DEVICE StageCopier(const Work& work) : a(work, 0, work.m, work.m_end) {
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p) b[p] = {work, 1 + p, work.n, work.problem->n};
  }

  template <bool ONLY_GATHERED = false> DEVICE void copy(const Params& params, u32 stage, int k, int k_count) {
    if constexpr (A::GATHERED || !ONLY_GATHERED) a.copy(params.numbers, stage + A::OFFSET, 0, k, k_count);
    if constexpr (B::GATHERED || !ONLY_GATHERED) {
#pragma unroll
      for (int p = 0; p < Operands::BS; ++p) b[p].copy(params.numbers, stage + B::OFFSET, p, k, k_count);
    }
  }
};
