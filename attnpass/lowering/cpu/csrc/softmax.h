// The running softmax of flash attention, for queries that lie across the lanes.
#pragma once

#include "product.h"

namespace attnpass {

// Rows that have seen nothing have a maximum of -inf, which must not be subtracted from itself.
ATTNPASS_INLINE Vec finite_shift(Vec row_max) { return row_max == -kInf ? Vec{} : row_max; }

// Calls body<N>(k) for chunks of a panel's rows: N vectors, from row k on, of which each row has `Vecs`.
template <int Vecs, class Body>
ATTNPASS_INLINE void each_chunk(int rows, Body body) {
  constexpr int kChunk = 2 * kPanelVecs;  // as many as the registers hold
  int k = 0;
  for (; k + kChunk / Vecs <= rows; k += kChunk / Vecs) body.template operator()<kChunk>(k);
  for (; k < rows; ++k) body.template operator()<Vecs>(k);
}

template <int Vecs>
constexpr int in_panel(int first_row, int vector) { return (first_row + vector / Vecs) * kPanel + vector % Vecs * kLanes; }

// Turns a panel of scores into weights, and updates each row's maximum and sum.
// `carry` receives the factor by which the sums of earlier steps shrink.
template <int Vecs>
void softmax_step(float* scores, int keys, float* row_max, float* row_sum, float* carry) {
  Vec best[Vecs], shift[Vecs], sum[Vecs] = {};
  ATTNPASS_UNROLL
  for (int v = 0; v < Vecs; ++v) best[v] = load(row_max + v * kLanes);
  _Pragma("GCC unroll 4")
  for (int k = 0; k < keys; ++k) {
    ATTNPASS_UNROLL
    for (int v = 0; v < Vecs; ++v) best[v] = larger(load(scores + k * kPanel + v * kLanes), best[v]);
  }
  ATTNPASS_UNROLL
  for (int v = 0; v < Vecs; ++v) shift[v] = finite_shift(best[v]);
  each_chunk<Vecs>(keys, [&]<int N>(int first) __attribute__((always_inline)) {
    Vec weights[N];
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) weights[i] = load(scores + in_panel<Vecs>(first, i)) - shift[i % Vecs];
    exp_nonpositive(weights);
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) sum[i % Vecs] += weights[i], store(scores + in_panel<Vecs>(first, i), weights[i]);
  });
  ATTNPASS_UNROLL
  for (int v = 0; v < Vecs; ++v) {
    const Vec shrink = exp_nonpositive(load(row_max + v * kLanes) - shift[v]);
    store(carry + v * kLanes, shrink);
    store(row_sum + v * kLanes, load(row_sum + v * kLanes) * shrink + sum[v]);
    store(row_max + v * kLanes, best[v]);
  }
}

}  // namespace attnpass
