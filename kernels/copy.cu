// Kernels that move elements. Each thread finds the sources of its own V results, so every write
// is coalesced.
#include "layout.cuh"
#include "pointwise.cu"

// Transposes, slices and space-to-depth: J::Source has one row, which lists the result's elements.
// They lie in memory in runs of J::RUN.
template <class J>
DEV auto gather(const J& job, u32 i) {
  using Source = typename J::Source;
  decltype(load<J::V>(job.x0)) values = {};
  UNROLL for (int first = 0; first < J::V; first += J::RUN) {
    const Place place = Source::start(0) + Source::Columns::at(i + first);
    if (!Source::holds(place)) continue;
    const auto run = load<J::RUN>(job.x0 + place.offset);
    UNROLL for (int e = 0; e < J::RUN; ++e) values[first + e] = run[e];
  }
  return values;
}

// Of an axis of LENGTH, the COUNT positions START, START + STEP, ...
template <int LENGTH, int START, int STEP, int COUNT>
struct Range {
  // Moves this axis's digit from the end of `index` into `offset`; false if it is not in range.
  static DEV bool take(u32& index, int& offset, int& stride) {
    const int distance = int(index % LENGTH) - START;
    index /= LENGTH;
    offset += distance / STEP * stride;
    stride *= COUNT;
    return distance % STEP == 0 && within(distance / STEP, COUNT);
  }
};

// Padding and concatenation: fills `values` if they lie in the slice that `source` goes to.
// The ranges are listed from the last axis to the first.
template <class... Ranges, class T, class Value, int V>
DEV void place_slice(Vec<Value, V>& values, const T* source, u32 i) {
  int offset = 0, stride = 1;
  if ((Ranges::take(i, offset, stride) && ...)) values = load<V>(source + offset);
}

template <int ROWS>
DEV int nearest_row(int row) {
  return smaller(larger(row, 0), ROWS - 1);
}

// Rows of x0, which is ROWS x WIDTH, by the indices in x1.
template <class J>
DEV auto take(const J& job, u32 i) {
  return load<J::V>(job.x0 + nearest_row<J::ROWS>(job.x1[i / J::WIDTH]) * J::WIDTH + i % J::WIDTH);
}

// Each row looks through all COUNT indices for itself, which keeps the order of its sum fixed.
template <class J>
DEV Vec<float, J::V> take_grad(const J& job, u32 i) {
  Vec<float, J::V> sums = {};
#pragma unroll 4
  for (int n = 0; n < J::COUNT; ++n) {
    if (nearest_row<J::ROWS>(job.x1[n]) != int(i / J::WIDTH)) continue;
    const auto grads = load<J::V>(job.x0 + n * J::WIDTH + i % J::WIDTH);
    UNROLL for (int e = 0; e < J::V; ++e) sums[e] += grads[e];
  }
  return sums;
}

// Adds up the PARTS of a product whose depth was split, first to last.
template <class J>
DEV Vec<float, J::V> sum_parts(const J& job, u32 i) {
  Vec<float, J::V> sums = {};
#pragma unroll 8
  for (int part = 0; part < J::PARTS; ++part) {
    const auto terms = load<J::V>(job.x0 + part * (J::VECTORS * J::V) + i);
    UNROLL for (int e = 0; e < J::V; ++e) sums[e] += terms[e];
  }
  return sums;
}
