// Bilinear resampling: crops, flips and warps of a data set that stays on the device as bytes.
//
// A thread makes V channels of one pixel, which is all of them in a photograph, so it works out
// the four neighbours once. Scaling to the model's range is the job's epilogue.
#include "pointwise.cu"

// The two pixels around a point along one axis, and their weights.
template <int LENGTH, bool CLAMP>
struct Neighbours {
  int pixel[2];
  float weight[2];

  DEV explicit Neighbours(float point) {
    point = fminf(fmaxf(point, -1), LENGTH);  // a NaN becomes -1
    const float low = floorf(point);
    UNROLL for (int side = 0; side < 2; ++side) {
      const int wanted = int(low) + side;
      pixel[side] = smaller(larger(wanted, 0), LENGTH - 1);
      const float share = side ? point - low : 1 - (point - low);
      weight[side] = CLAMP || pixel[side] == wanted ? share : 0;
    }
  }
};

// x0: COUNT images of H x W x C; x1: which image each result reads; x2: its 2 x 3 affine map;
// x3, if SHIFTED: a (y, x) displacement for each pixel.
template <class J>
DEV Vec<float, J::V> sample(const J& job, u32 i) {
  Pixel<J::OUT_H, J::OUT_W, J::C> out(i);
  const float* map = job.x2 + out.image * 6;
  float y = map[0] * out.y + map[1] * out.x + map[2];
  float x = map[3] * out.y + map[4] * out.x + map[5];
  if constexpr (J::SHIFTED) {
    const auto shift = load<2>(job.x3 + i / J::C * 2);
    y += shift[0], x += shift[1];
  }
  const Neighbours<J::H, J::CLAMP> down(y);
  const Neighbours<J::W, J::CLAMP> across(x);
  out.image = smaller(larger(job.x1[out.image], 0), J::COUNT - 1);
  Vec<float, J::V> sums = {};
  UNROLL for (int corner = 0; corner < 4; ++corner) {
    const int at = out.template in<J::H, J::W>(down.pixel[corner / 2], across.pixel[corner % 2]);
    const auto values = load<J::V>(job.x0 + at);
    const float weight = down.weight[corner / 2] * across.weight[corner % 2];
    UNROLL for (int e = 0; e < J::V; ++e) sums[e] += values[e] * weight;
  }
  return sums;
}
