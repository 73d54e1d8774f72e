// The running softmax of flash attention.
#pragma once

#include "groups.h"

namespace attnpass {

// Rows that have seen nothing have a maximum of -inf, which must not be subtracted from itself.
ATTNPASS_INLINE Vec finite_shift(Vec row_max) { return row_max == -kInf ? Vec{} : row_max; }

// Each row's largest score so far, and its sum of weights relative to that.
struct RowStates {
  float max[kMostRows + kLanes] = {}, sum[kMostRows + kLanes] = {};

  // A sink counts as a key that came first.
  void start(const Problem& p, const Rows& rows) {
    std::fill_n(max, kMostRows, -kInf), std::fill_n(sum, kMostRows, 0.f);
    if (p.sinks) rows.each([&](int row, int64_t h, int64_t query) { max[row] = p.sink(rows.b, h, query), sum[row] = max[row] != -kInf; });
  }
};

constexpr int kChunk = 2 * kPanelVecs;  // as many of a panel's vectors as the registers hold during an exponential

constexpr int kExpWork = 12;  // an exponential takes as long as so many multiply-adds

// x = e^exponent(x), for `count` floats. Returns the sum of the vectors.
template <class Exponent>
ATTNPASS_INLINE Vec exponentiate(float* x, int64_t count, Exponent exponent, Lookahead& ahead) {
  Lookahead::Cursor cursor = ahead.cursor;
  Vec sum{};
  auto take = [&]<int N>() __attribute__((always_inline)) {
    ahead.after(N * kExpWork, cursor);
    Vec chunk[N];
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) chunk[i] = exponent(load(x + i * kLanes));
    exp_nonpositive(chunk);
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) sum += chunk[i], store(x + i * kLanes, chunk[i]);
    x += N * kLanes;
  };
  for (float* const end = x + (count & -(4 * kLanes)); x != end;) take.template operator()<4>();
  if (count & 2 * kLanes) take.template operator()<2>();
  if (count & kLanes) take.template operator()<1>();
  ahead.cursor = cursor;
  return sum;
}

// Calls body<N>(k) for chunks of a panel: N vectors, from row k on.
template <class Body>
ATTNPASS_INLINE void each_chunk(int rows, Body body) {
  int k = 0;
  for (; k + kChunk / kPanelVecs <= rows; k += kChunk / kPanelVecs) body.template operator()<kChunk>(k);
  for (; k < rows; ++k) body.template operator()<kPanelVecs>(k);
}

// Turns a panel of scores into weights, and updates each row's maximum and sum.
// `carry` receives the factor by which the sums of earlier steps shrink.
// `kAsPairs` leaves the weights as pairs, and sums those, so that a mean in V comes out exactly.
template <bool kAsPairs>
void softmax_step(float* scores, int keys, float* row_max, float* row_sum, float* carry) {
  Vec best[kChunk], shift[kPanelVecs], sum[kPanelVecs] = {};
  ATTNPASS_UNROLL
  for (int i = 0; i < kChunk; ++i) best[i] = load(row_max + i % kPanelVecs * kLanes);
  each_chunk(keys, [&]<int N>(int first) __attribute__((always_inline)) {
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) best[i] = larger(load(scores + first * kPanel + i * kLanes), best[i]);
  });
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) best[v] = larger(best[v], best[v + kPanelVecs]), shift[v] = finite_shift(best[v]);
  each_chunk(keys, [&]<int N>(int first) __attribute__((always_inline)) {
    Vec weights[N];
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) weights[i] = load(scores + first * kPanel + i * kLanes) - shift[i % kPanelVecs];
    exp_nonpositive<kAsPairs>(weights);
    ATTNPASS_UNROLL
    for (int i = 0; !kAsPairs && i < N; ++i) sum[i % kPanelVecs] += weights[i], store(scores + first * kPanel + i * kLanes, weights[i]);
    ATTNPASS_UNROLL
    for (int v = 0; kAsPairs && v < kPanelVecs; ++v) {
      const Vec pair = Pairs::truncated(weights[v], N == kChunk ? weights[N - kPanelVecs + v] : Vec{});
      sum[v] = Pairs::plus_times(sum[v], pair, Pairs::ones());
      store(scores + first / 2 * kPanel + v * kLanes, pair);
    }
  });
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) {
    const Vec shrink = exp_nonpositive(load(row_max + v * kLanes) - shift[v]);
    store(carry + v * kLanes, shrink);
    store(row_sum + v * kLanes, load(row_sum + v * kLanes) * shrink + sum[v]);
    store(row_max + v * kLanes, best[v]);
  }
}

}  // namespace attnpass
