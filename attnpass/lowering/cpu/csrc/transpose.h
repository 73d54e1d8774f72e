// Transposes between rows of a tensor and the lanes of a panel.
#pragma once

#include <utility>

#include "simd.h"

namespace attnpass {

constexpr int kSquare = kLanes < 8 ? kLanes : 8;
typedef float SquareRow __attribute__((vector_size(4 * kSquare)));

// Swaps the off-diagonal corners of each block of 2 * kSide rows and columns, then those of the smaller blocks.
template <int kSide, int... kLane>
ATTNPASS_INLINE void swap_corners(SquareRow (&x)[kSquare], std::integer_sequence<int, kLane...> lanes) {
  ATTNPASS_UNROLL
  for (int i = 0; i < kSquare; ++i) {
    if (i & kSide) continue;
    const SquareRow upper = x[i], lower = x[i + kSide];
    x[i] = picked<(kLane & kSide ? kSquare + kLane - kSide : kLane)...>(upper, lower);
    x[i + kSide] = picked<(kLane & kSide ? kSquare + kLane : kLane + kSide)...>(upper, lower);
  }
  if constexpr (kSide > 1) swap_corners<kSide / 2>(x, lanes);
}

// to[c][r] = from[r][c]
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
  const int64_t whole_rows = rows - rows % kSquare, whole_columns = columns - columns % kSquare;
  for (int64_t r = 0; r < whole_rows; r += kSquare) {
    for (int64_t c = 0; c < whole_columns; c += kSquare) {
      SquareRow x[kSquare];
      ATTNPASS_UNROLL
      for (int i = 0; i < kSquare; ++i) x[i] = load<SquareRow>(from + (r + i) * from_stride + c);
      swap_corners<kSquare / 2>(x, std::make_integer_sequence<int, kSquare>{});
      ATTNPASS_UNROLL
      for (int i = 0; i < kSquare; ++i) store(to + (c + i) * to_stride + r, x[i]);
    }
  }
  for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

}  // namespace attnpass
