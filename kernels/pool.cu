// Pooling of NHWC images, V channels to a thread.
//
// The images are H x W x C and the pooled maps OUT_H x OUT_W x C. The gradients gather: each pixel
// visits the windows that cover it, so there are no atomics and the order of each sum is fixed.
// Overlapping windows meet in the cache, so memory sees each array once.
#include "pointwise.cu"

// Also stores each maximum's place in its window, in the narrowest integer that holds it.
template <class J>
DEV Vec<float, J::V> max_pool(const J& job, u32 i) {
  const Pixel<J::OUT_H, J::OUT_W, J::C> out(i);
  auto best = filled<J::V>(-infinity());
  Vec<typename J::Index, J::V> places = {};
  bool is_first = true;
  constexpr int AT_ONCE = smaller(J::SIZE_Y * J::SIZE_X, 9);
#pragma unroll AT_ONCE
  for (int place = 0; place < J::SIZE_Y * J::SIZE_X; ++place) {
    const int y = out.y * J::STRIDE_Y + place / J::SIZE_X * J::DILATION_Y - J::TOP;
    const int x = out.x * J::STRIDE_X + place % J::SIZE_X * J::DILATION_X - J::LEFT;
    if (J::PADDED && !(within(y, J::H) && within(x, J::W))) continue;
    const auto values = load<J::V>(job.x0 + out.template in<J::H, J::W>(y, x));
    UNROLL for (int e = 0; e < J::V; ++e) {
      if (is_first || beats(values[e], best[e])) best[e] = values[e], places[e] = place;
    }
    is_first = false;
  }
  store(job.places() + i, places);
  return best;
}

// Along one axis: the window `back` steps before the last that starts at or before `position`.
template <int SIZE, int STRIDE, int DILATION, int COUNT>
struct Cover {
  static constexpr int MOST = (SIZE - 1) * DILATION / STRIDE + 1;  // windows over one position
  int window, tap;
  bool is_real;

  DEV Cover(u32 position, int back) {
    const u32 distance = position % STRIDE + back * STRIDE;
    window = int(position / STRIDE) - back;
    tap = distance / DILATION;
    is_real = within(window, COUNT) && tap < SIZE && distance % DILATION == 0;
  }
};

// x0 holds the gradient of the maxima, and x1 their places.
template <class J>
DEV Vec<float, J::V> unpool(const J& job, u32 i) {
  using Down = Cover<J::SIZE_Y, J::STRIDE_Y, J::DILATION_Y, J::OUT_H>;
  using Across = Cover<J::SIZE_X, J::STRIDE_X, J::DILATION_X, J::OUT_W>;
  const Pixel<J::H, J::W, J::C> pixel(i);
  Vec<float, J::V> sums = {};
  constexpr int AT_ONCE = smaller(Down::MOST * Across::MOST, 4);
#pragma unroll AT_ONCE
  for (int n = 0; n < Down::MOST * Across::MOST; ++n) {
    const Down down(pixel.y + J::TOP, n / Across::MOST);
    const Across across(pixel.x + J::LEFT, n % Across::MOST);
    if (!down.is_real || !across.is_real) continue;
    const int at = pixel.template in<J::OUT_H, J::OUT_W>(down.window, across.window);
    const auto grads = load<J::V>(job.x0 + at);
    const auto places = load<J::V>(job.x1 + at);
    const int place = down.tap * J::SIZE_X + across.tap;
    UNROLL for (int e = 0; e < J::V; ++e) sums[e] += places[e] == place ? grads[e] : 0;
  }
  return sums;
}

// Positions from `first` to before `last` along one axis.
struct Span {
  int first, last, divisor;
};

// J::rows(y) and J::columns(x) give an output's box.
template <class J>
DEV Vec<float, J::V> avg_pool(const J& job, u32 i) {
  const Pixel<J::OUT_H, J::OUT_W, J::C> out(i);
  const Span rows = J::rows(out.y), columns = J::columns(out.x);
  Vec<float, J::V> sums = {};
  for (int y = rows.first; y < rows.last; ++y) {
    for (int x = columns.first; x < columns.last; ++x) {
      const auto values = load<J::V>(job.x0 + out.template in<J::H, J::W>(y, x));
      UNROLL for (int e = 0; e < J::V; ++e) sums[e] += values[e];
    }
  }
  UNROLL for (int e = 0; e < J::V; ++e) sums[e] /= float(rows.divisor * columns.divisor);
  return sums;
}

// J::rows_over(y) and J::columns_over(x) give the outputs whose boxes hold a pixel.
template <class J>
DEV Vec<float, J::V> avg_pool_grad(const J& job, u32 i) {
  const Pixel<J::H, J::W, J::C> pixel(i);
  const Span rows = J::rows_over(pixel.y), columns = J::columns_over(pixel.x);
  Vec<float, J::V> sums = {};
  for (int y = rows.first; y < rows.last; ++y) {
    for (int x = columns.first; x < columns.last; ++x) {
      const auto grads = load<J::V>(job.x0 + pixel.template in<J::OUT_H, J::OUT_W>(y, x));
      const float share = 1 / float(J::rows(y).divisor * J::columns(x).divisor);
      UNROLL for (int e = 0; e < J::V; ++e) sums[e] += grads[e] * share;
    }
  }
  return sums;
}

// Local response normalisation's sum over the channels within J::REACH of each one.
template <class J>
DEV Vec<float, J::V> window_sum(const J& job, u32 i) {
  constexpr int MARGIN = ceil_div(J::REACH, J::V) * J::V;
  const int channel = i % J::C;
  Vec<float, J::V> sums = {};
#pragma unroll 5
  for (int shift = -MARGIN; shift <= MARGIN; shift += J::V) {
    if (!within(channel + shift, J::C)) continue;
    const auto values = load<J::V>(job.x0 + (int(i) + shift));
    UNROLL for (int from = 0; from < J::V; ++from) {
      UNROLL for (int e = 0; e < J::V; ++e) {
        if (within(shift + from - e + J::REACH, 2 * J::REACH + 1)) sums[e] += values[from];
      }
    }
  }
  return sums;
}
