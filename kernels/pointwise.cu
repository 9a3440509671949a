// The loop of every kernel in which a thread makes V neighbouring results by itself.
//
// `job.head(i)` is a function from pool.cu, copy.cu, sample.cu or relu.cu, or nothing. Each array
// is read or written once, and neighbouring threads touch neighbouring vectors.
#include "common.cuh"

template <class Job>
DEV void pointwise(const Job& job, u32 block) {
  const u32 end = smaller<u32>((block + 1) * Job::PER_BLOCK, Job::VECTORS);
  for (u32 vector = block * Job::PER_BLOCK + threadIdx.x; vector < end; vector += THREADS) {
    const u32 i = vector * Job::V;
    const auto inputs = job.fetch(i);
    job.finish(i, inputs, job.head(i));
  }
}
