// The running softmax of flash attention, for queries that lie across the lanes.
#pragma once

#include "product.h"

namespace attnpass {

// Rows that have seen nothing have a maximum of -inf, which must not be subtracted from itself.
ATTNPASS_INLINE Vec finite_shift(Vec row_max) { return row_max == -kInf ? Vec{} : row_max; }

// Turns a panel of scores into weights, and updates each row's maximum and sum.
// `carry` receives the factor by which the sums of earlier steps shrink.
inline void softmax_step(float* scores, int keys, float* row_max, float* row_sum, float* carry) {
  Vec best[kPanelVecs], shift[kPanelVecs], sum[kPanelVecs] = {};
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) best[v] = load(row_max + v * kLanes);
  for (int k = 0; k < keys; ++k) {
    ATTNPASS_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) best[v] = larger(load(scores + k * kPanel + v * kLanes), best[v]);
  }
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) shift[v] = finite_shift(best[v]);
  _Pragma("GCC unroll 2")
  for (int k = 0; k < keys; ++k) {
    ATTNPASS_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) {
      float* score = scores + k * kPanel + v * kLanes;
      const Vec weight = exp_nonpositive(load(score) - shift[v]);
      sum[v] += weight;
      store(score, weight);
    }
  }
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) {
    const Vec shrink = exp_nonpositive(load(row_max + v * kLanes) - shift[v]);
    store(carry + v * kLanes, shrink);
    store(row_sum + v * kLanes, load(row_sum + v * kLanes) * shrink + sum[v]);
    store(row_max + v * kLanes, best[v]);
  }
}

}  // namespace attnpass
