// A warp's share of a product: ROWS x COLUMNS sums in registers, fed from tiles in shared memory.
//
// Both kinds add the terms of a sum in the order of the depth, whatever the sizes of the tiles.
// `fetch` reads STEP of the depth into registers, and `add` multiplies it. `spill` writes one slab
// of SLAB rows to shared memory as floats, with PITCH between rows. Lane 4 * g + t of the warp is
// called (g, t).
#include "tile.cuh"

DEV u32 lane_g() { return threadIdx.x % WARP / 4; }
DEV u32 lane_t() { return threadIdx.x % 4; }

// Exact float32, by fused multiply-adds. At 64 x 32, 16 loads of 16 bytes feed 256 of them.
template <class TileA, class TileB, int ROWS, int COLUMNS>
class PlainSums {
  static constexpr int DOWN = ROWS / 8, ACROSS = COLUMNS / 4;
  float sums[DOWN][ACROSS] = {};

  // Lanes take turns in runs of this many rows: what one load from the tile brings.
  template <class Tile, int COUNT>
  static constexpr int RUN = Tile::DEEP ? 1 : smaller(4, lowest_bit(COUNT));

  template <class Tile, int COUNT, int LANES>
  static DEV u32 owned(u32 lane, int n) {
    constexpr int R = RUN<Tile, COUNT>;
    return (n / R * LANES + lane) * R + n % R;
  }

  template <class Tile, int LANES, int COUNT>
  static DEV void read(float (&out)[COUNT][4], const char* tile, u32 first, u32 lane, int depth) {
    constexpr int R = RUN<Tile, COUNT>;
    UNROLL for (int n = 0; n < COUNT; n += R) {
      const u32 across = first + owned<Tile, COUNT, LANES>(lane, n);
      if constexpr (Tile::DEEP) {
        const auto run = load<4>(Tile::find(tile, across, depth));
        UNROLL for (int k = 0; k < 4; ++k) out[n][k] = run[k];
      } else {
        UNROLL for (int k = 0; k < 4; ++k) {
          const auto run = load<R>(Tile::find(tile, across, depth + k));
          UNROLL for (int e = 0; e < R; ++e) out[n + e][k] = run[e];
        }
      }
    }
  }

 public:
  static constexpr int STEP = 4, SLAB = smaller(ROWS, 32), PITCH = COLUMNS + 4;

  struct Fragments {
    float a[DOWN][4], b[ACROSS][4];
  };

  static DEV Fragments fetch(const char* tiles, u32 row, u32 column, int depth) {
    Fragments out;
    read<TileA, 8>(out.a, tiles, row, lane_g(), depth);
    read<TileB, 4>(out.b, tiles + TileA::BYTES, column, lane_t(), depth);
    return out;
  }

  DEV void add(const Fragments& in) {
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int i = 0; i < DOWN; ++i) {
        UNROLL for (int j = 0; j < ACROSS; ++j) {
          sums[i][j] = fmaf(in.a[i][k], in.b[j][k], sums[i][j]);
        }
      }
    }
  }

  DEV void spill(float* target, int slab) const {
    constexpr int R = RUN<TileB, ACROSS>;
    UNROLL for (int i = 0; i < DOWN; ++i) {
      if (i * 8 / SLAB != slab) continue;
      float* row = target + owned<TileA, DOWN, 8>(lane_g(), i % (SLAB / 8)) * PITCH;
      UNROLL for (int j = 0; j < ACROSS; j += R) {
        Vec<float, R> run;
        UNROLL for (int e = 0; e < R; ++e) run[e] = sums[i][j + e];
        store(row + owned<TileB, ACROSS, 4>(lane_t(), j), run);
      }
    }
  }
};

DEV void mma(float, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_tf32(c, a, b0, b1); }
DEV void mma(bf16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_bf16(c, a, b0, b1); }
DEV void mma(fp16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  mma_fp16(c, a, b0, b1);
#else
  mma_fp16_half(c, a[0], a[1], b0);
  mma_fp16_half(c, a[2], a[3], b1);
#endif
}

// Tensor cores, with float32 sums. Tiles of float are multiplied as tf32.
template <class TileA, class TileB, int ROWS, int COLUMNS>
class TensorSums {
  using Element = typename TileA::Element;
  static constexpr int DOWN = ROWS / 16, ACROSS = COLUMNS / 8;
  static constexpr int HALF_STEP = 16 / sizeof(Element);
  float sums[DOWN][ACROSS][4] = {};

  // The quarters of `out` are the 8 rows from `first` and from `first + SECOND`, by the two halves
  // of the step. `mma` needs each operand in neighbouring registers, so for A the rows change
  // first, and for B the halves. Any other order costs two moves for each `mma`.
  template <class Tile, int SECOND, bool IS_A>
  static DEV void read(u32 (&out)[4], const char* tile, u32 first, int depth) {
    const u32 quarter = threadIdx.x % WARP / 8, line = threadIdx.x % 8;
    const auto across_of = [&](u32 q) { return first + (IS_A ? q % 2 : q / 2) * SECOND; };
    const auto down_of = [&](u32 q) { return depth + (IS_A ? q / 2 : q % 2) * HALF_STEP; };
    const u32 across = across_of(quarter), down = down_of(quarter);
    if constexpr (Tile::DEEP) {
      load_matrices<false>(out, Tile::find(tile, across + line, down));
    } else if constexpr (sizeof(Element) == 2) {
      load_matrices<true>(out, Tile::find(tile, across, down + line));
    } else {  // `ldmatrix` cannot transpose 32-bit elements
      UNROLL for (int q = 0; q < 4; ++q) {
        out[q] = __float_as_uint(*Tile::find(tile, across_of(q) + lane_g(), down_of(q) + lane_t()));
      }
    }
    if constexpr (sizeof(Element) == 4) {
      UNROLL for (int q = 0; q < 4; ++q) out[q] = round_to_tf32(out[q]);
    }
  }

 public:
  static constexpr int STEP = 2 * HALF_STEP, SLAB = 16, PITCH = COLUMNS + 8;

  struct Fragments {
    u32 a[DOWN][4], b[ceil_div(ACROSS, 2)][4];
  };

  static DEV Fragments fetch(const char* tiles, u32 row, u32 column, int depth) {
    Fragments out;
    constexpr int SECOND = ACROSS == 1 ? 0 : 8;
    UNROLL for (int j = 0; j < ACROSS; j += 2) {
      read<TileB, SECOND, false>(out.b[j / 2], tiles + TileA::BYTES, column + 8 * j, depth);
    }
    UNROLL for (int i = 0; i < DOWN; ++i) {
      read<TileA, 8, true>(out.a[i], tiles, row + 16 * i, depth);
    }
    return out;
  }

  DEV void add(const Fragments& in) {
    UNROLL for (int i = 0; i < DOWN; ++i) {
      UNROLL for (int j = 0; j < ACROSS; ++j) {
        mma(Element{}, sums[i][j], in.a[i], in.b[j / 2][j % 2 * 2], in.b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  DEV void spill(float* target, int slab) const {
    float* own = target + lane_g() * PITCH + 2 * lane_t();
    UNROLL for (int i = 0; i < DOWN; ++i) {
      if (i != slab) continue;
      UNROLL for (int j = 0; j < ACROSS; ++j) {
        store(own + 8 * j, Vec<float, 2>{sums[i][j][0], sums[i][j][1]});
        store(own + 8 * j + 8 * PITCH, Vec<float, 2>{sums[i][j][2], sums[i][j][3]});
      }
    }
  }
};
