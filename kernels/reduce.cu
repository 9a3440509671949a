// Sums, maxima and minima over the middle axis of (OUTER, LENGTH, INNER), fused with the pointwise
// arithmetic that makes their terms. The input is read once, in coalesced vectors.
//
// A team of LANES threads makes one vector of results: each lane strides along the axis, then the
// lanes join in a butterfly. A long axis is cut into PARTS, and a second job joins those. All of
// this follows from the shape, so the order of a sum never changes.
#include "common.cuh"

struct Sum {
  static DEV float of(float a, float b) { return a + b; }
  static DEV int of(int a, int b) { return int(u32(a) + u32(b)); }
};
struct Max {  // both pass a NaN on
  template <class T> static DEV T of(T a, T b) { return a > b || a != a ? a : b; }
};
struct Min {
  template <class T> static DEV T of(T a, T b) { return a < b || a != a ? a : b; }
};

// The values of the thread whose number differs from this one's in the bit `distance`.
template <class T, int V>
DEV Vec<T, V> exchange(Vec<T, V> values, int distance) {
  if (distance < WARP) {
    UNROLL for (int e = 0; e < V; ++e) values[e] = __shfl_xor_sync(~0u, values[e], distance);
    return values;
  }
  auto* slots = reinterpret_cast<Vec<T, V>*>(shared_memory());
  slots[threadIdx.x] = values;
  __syncthreads();
  values = slots[threadIdx.x ^ distance];
  __syncthreads();
  return values;
}

template <class J>
struct Team {
  // Neighbouring threads read neighbouring memory: along the axis if it is the last, and if not,
  // across it.
  static constexpr bool ALONG = J::INNER == 1;
  static constexpr int COUNT = THREADS / J::LANES;  // teams in a block
  static constexpr int GAP = ALONG ? 1 : COUNT;     // in thread numbers, between a team's lanes
  static constexpr int WIDTH = ALONG ? 1 : J::V;    // results of one team

  u32 unit;  // which vector of the result, laid out as (OUTER, PARTS, INNER)
  bool is_busy;

  static DEV u32 number() { return ALONG ? threadIdx.x / J::LANES : threadIdx.x % COUNT; }
  static DEV u32 lane() { return threadIdx.x / GAP % J::LANES; }

  // Every thread of the block must call this.
  template <class Kind, class T>
  DEV void conclude(T* target, const Vec<T, J::V>& own) const {
    Vec<T, WIDTH> totals;
    UNROLL for (int e = 0; e < J::V; ++e) {
      totals[e % WIDTH] = e < WIDTH ? own[e] : Kind::of(totals[0], own[e]);
    }
    UNROLL for (int distance = GAP; distance < GAP * J::LANES; distance *= 2) {
      const auto others = exchange(totals, distance);
      UNROLL for (int e = 0; e < WIDTH; ++e) totals[e] = Kind::of(totals[e], others[e]);
    }
    if (is_busy && lane() == 0) store(target + unit * WIDTH, totals);
  }
};

// Here `job.finish` adds its terms to `totals`, and `job.conclude` hands each total to the team.
template <class J>
DEV void reduce(const J& job, u32 block) {
  using T = Team<J>;
  constexpr u32 ACROSS = J::INNER / T::WIDTH, ADVANCE = J::V / T::WIDTH;
  const u32 end = smaller<u32>((block + 1) * J::PER_BLOCK, J::OUTER * J::PARTS * ACROSS);
  for (u32 first = block * J::PER_BLOCK; first < end; first += T::COUNT) {
    const T team{first + T::number(), first + T::number() < end};
    const u32 outer = team.unit / ACROSS / J::PARTS, part = team.unit / ACROSS % J::PARTS;
    const u32 start = outer * J::LENGTH * J::INNER + team.unit % ACROSS * T::WIDTH;
    const u32 stop = team.is_busy ? smaller<u32>((part + 1) * J::PER_PART, J::LENGTH) : 0;
    auto totals = job.identities();
#pragma unroll 4
    for (u32 n = part * J::PER_PART + T::lane() * ADVANCE; n < stop; n += J::LANES * ADVANCE) {
      const u32 i = start + n * J::INNER;
      job.finish(i, job.fetch(i), totals);
    }
    job.conclude(team, totals);
  }
}
