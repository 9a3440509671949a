// Convolution, both of its gradients and dense layers, as one implicit matrix product.
//
//                     rows of C        columns of C           depth
//   forward           output pixels    output channels        taps x input channels
//   input gradient    input pixels     input channels         taps x output channels
//   weight gradient   taps x inputs    output channels        output pixels
//
// A, B and C are views (layout.cuh), so no patch matrix is ever stored. A block makes a tile of
// TILE_ROWS x TILE_COLUMNS and walks the depth in steps of TILE_DEPTH, with STAGES steps in shared
// memory: while the warps multiply one, the next are on their way. A step reads
// (TILE_ROWS + TILE_COLUMNS) x TILE_DEPTH elements, mostly from L2, for their product in
// multiply-adds, which is why large tiles pay. C is written once, after pooling and the epilogue.
//
// With few tiles and a long depth, SPLITS blocks each sum PER_SPLIT of it into their own copy of
// C, and `sum_parts` (copy.cu) adds the copies in order.
#include "multiply.cuh"

// Takes a slab of a warp's sums from shared memory to global memory, in whole vectors.
// With POOL > 1, each POOL neighbouring rows are one window of max pooling.
template <class J, class Sums, int COLUMNS>
DEV void write_slab(const J& job, const float* slab, Place start, u32 row, u32 column) {
  using C = typename J::C;
  constexpr int V = J::V, PER_ROW = COLUMNS / V, VECTORS = Sums::SLAB / J::POOL * PER_ROW;
  constexpr int TURNS = ceil_div(VECTORS, WARP), BATCH = smaller(lowest_bit(TURNS), J::BATCH);
#pragma unroll 1
  for (int turn = 0; turn < TURNS; turn += BATCH) {
    // An epilogue may write in place, so the compiler cannot move loads ahead of stores by itself.
    typename J::Inputs inputs[BATCH];
    int offsets[BATCH];
    UNROLL for (int n = 0; n < BATCH; ++n) {
      const u32 vector = (turn + n) * WARP + threadIdx.x % WARP;
      const u32 r = row / J::POOL + vector / PER_ROW, c = column + vector % PER_ROW * V;
      const Place place = start + C::Rows::at(r) + C::Columns::at(c);
      const bool is_real =
          vector < VECTORS && r < C::Rows::SIZE && c < C::Columns::SIZE && C::holds(place);
      offsets[n] = is_real ? place.offset : -1;
      if (is_real) inputs[n] = job.fetch(place.offset);
    }
    UNROLL for (int n = 0; n < BATCH; ++n) {
      if (offsets[n] < 0) continue;
      const u32 vector = (turn + n) * WARP + threadIdx.x % WARP;
      const float* window = slab + vector / PER_ROW * J::POOL * Sums::PITCH + vector % PER_ROW * V;
      auto best = load<V>(window);
      if constexpr (J::POOL > 1) {
        Vec<u8, V> places = {};
        UNROLL for (int place = 1; place < J::POOL; ++place) {
          const auto values = load<V>(window + place * Sums::PITCH);
          UNROLL for (int e = 0; e < V; ++e) {
            if (beats(values[e], best[e])) best[e] = values[e], places[e] = place;
          }
        }
        store(job.places() + offsets[n], places);
      }
      job.finish(offsets[n], inputs[n], best);
    }
  }
}

template <class J, class TileA, class TileB, class Sums, class CopyA, class CopyB>
DEV void sum_over_depth(Sums& sums, CopyA& a, CopyB& b, u32 first, int steps, u32 row, u32 column) {
  constexpr bool ASYNC = J::A::ASYNC || J::B::ASYNC;
  constexpr int STAGE = TileA::BYTES + TileB::BYTES, AHEAD = J::STAGES - 1;
  static_assert(J::STAGES * STAGE <= J::SHARED, "the stages must fit in shared memory");
  char* const stages = shared_memory();

  const auto begin = [&](int step, char* stage) {
    if (step < steps) {
      a.begin(stage, first + step * J::TILE_DEPTH);
      b.begin(stage + TileA::BYTES, first + step * J::TILE_DEPTH);
    }
    if constexpr (ASYNC) commit_copies();  // even if empty, so that counting groups stays simple
  };
  const auto end = [&](int step, char* stage) {
    if (step < steps) a.end(stage), b.end(stage + TileA::BYTES);
  };

#pragma unroll 1
  for (int step = 0; step < AHEAD; ++step) {
    begin(step, stages + step * STAGE);
    end(step, stages + step * STAGE);
  }
  u32 reading = 0, filling = AHEAD * STAGE;
  const auto await_tiles = [&] {
    if constexpr (ASYNC) wait_for_copies<AHEAD - 1>();
    __syncthreads();  // the next step's tiles have arrived, and this step's are free
  };
  const auto advance = [&](int step) {
    end(step + AHEAD, stages + filling);
    await_tiles();
    filling = reading;
    reading = reading == AHEAD * STAGE ? 0 : reading + STAGE;
  };
  const auto fetch = [&](int slice) {
    return Sums::fetch(stages + reading, row, column, slice * Sums::STEP);
  };

  constexpr int SLICES = J::TILE_DEPTH / Sums::STEP;
  await_tiles();
  if constexpr (sizeof(typename J::Element) == 2) {
    // Each slice is fetched while the one before it is multiplied, even across the barrier.
    auto next = fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      UNROLL for (int slice = 0; slice < SLICES; ++slice) {
        const auto current = next;
        if (slice == SLICES - 1) advance(step);
        next = fetch((slice + 1) % SLICES);
        sums.add(current);
        // Here the address arithmetic overlaps multiplications that are already under way.
        if (slice == 0) begin(step + AHEAD, stages + filling);
      }
    }
    __syncthreads();  // the last fetch, of stale tiles, is over: the stages can hold the slabs
  } else {
    // Floats leave no registers for that, nor for the addresses of a whole unrolled step.
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      begin(step + AHEAD, stages + filling);
#pragma unroll 2
      for (int slice = 0; slice < SLICES; ++slice) sums.add(fetch(slice));
      advance(step);
    }
  }
}

template <class J>
DEV void product(const J& job, u32 block) {
  using A = typename J::A;
  using B = typename J::B;
  using TileA = Tile<typename J::Element, J::TILE_ROWS, J::TILE_DEPTH, A::DEEP>;
  using TileB = Tile<typename J::Element, J::TILE_COLUMNS, J::TILE_DEPTH, B::DEEP>;
  constexpr int WARPS_ACROSS = THREADS / WARP / J::WARPS_DOWN;
  constexpr int ROWS = J::TILE_ROWS / J::WARPS_DOWN, COLUMNS = J::TILE_COLUMNS / WARPS_ACROSS;
  using Sums = Either<J::TENSOR_CORES, TensorSums<TileA, TileB, ROWS, COLUMNS>,
                      PlainSums<TileA, TileB, ROWS, COLUMNS>>;

  // Blocks that run together share rows of A, the larger operand, in L2.
  constexpr u32 ACROSS = ceil_div(B::View::Rows::SIZE, J::TILE_COLUMNS);
  constexpr u32 DOWN = ceil_div(A::View::Rows::SIZE, J::TILE_ROWS);
  const u32 left = block % ACROSS * J::TILE_COLUMNS, top = block / ACROSS % DOWN * J::TILE_ROWS;
  const u32 split = block / (ACROSS * DOWN) % J::SPLITS, group = block / (ACROSS * DOWN * J::SPLITS);
  const u32 warp = threadIdx.x / WARP;
  const u32 row = warp / WARPS_ACROSS * ROWS, column = warp % WARPS_ACROSS * COLUMNS;

  Sums sums;
  if constexpr (J::DEPTH > 0) {  // a strided window may leave pixels that no tap reaches
    TileCopy<A, TileA, typename A::Source> a(job.x0, group, top);
    TileCopy<B, TileB, typename B::Source> b(job.x1, group, left);
    const int first = split * J::PER_SPLIT;
    const int steps = ceil_div(smaller(J::DEPTH - first, +J::PER_SPLIT), J::TILE_DEPTH);
    sum_over_depth<J, TileA, TileB>(sums, a, b, first, steps, row, column);
  }

  constexpr int SLAB_SIZE = Sums::SLAB * Sums::PITCH;
  static_assert(THREADS / WARP * SLAB_SIZE * 4 <= J::SHARED, "the slabs must fit in shared memory");
  float* const slab = reinterpret_cast<float*>(shared_memory()) + warp * SLAB_SIZE;
  const Place start = J::C::start(group) + Place{int(split * J::SPLIT_STRIDE), 0, 0};
  UNROLL for (int n = 0; n < ROWS / Sums::SLAB; ++n) {
    sums.spill(slab, n);
    __syncwarp();
    write_slab<J, Sums, COLUMNS>(job, slab, start, top + row + n * Sums::SLAB, left + column);
    __syncwarp();
  }
}
