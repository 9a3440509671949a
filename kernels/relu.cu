// ReLU and its gradient when they run alone. In a compiled step they join a neighbour's epilogue.
// Both let a NaN through.
#include "pointwise.cu"

template <class Job>
DEV auto relu(const Job& job, u32 i) {
  auto values = load<Job::V>(job.x0 + i);
  UNROLL for (int e = 0; e < Job::V; ++e) values[e] = values[e] < 0 ? 0 : values[e];
  return values;
}

// x0 is the incoming gradient, and x1 is ReLU's output.
template <class Job>
DEV auto relu_grad(const Job& job, u32 i) {
  auto grads = load<Job::V>(job.x0 + i);
  const auto outputs = load<Job::V>(job.x1 + i);
  UNROLL for (int e = 0; e < Job::V; ++e) grads[e] = outputs[e] <= 0 ? 0 : grads[e];
  return grads;
}
