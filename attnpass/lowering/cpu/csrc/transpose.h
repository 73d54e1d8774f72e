// Transposes between rows of a tensor and the lanes of a panel.
#pragma once

#include <array>
#include <utility>

#include "simd.h"

namespace attnpass {

constexpr int kSquare = kLanes < 8 ? kLanes : 8;
typedef float SquareRow __attribute__((vector_size(4 * kSquare)));

// Four floats of a row, and in a wider vector those of the row four further on.
ATTNPASS_INLINE SquareRow quads(const float* from, int64_t stride) {
#if defined(__AVX2__) && ATTNPASS_LANES >= 8
  return _mm256_loadu2_m128(from + 4 * stride, from);
#else
  SquareRow x;
  for (int lane = 0; lane < kSquare; ++lane) x[lane] = from[lane / 4 * 4 * stride + lane % 4];
  return x;
#endif
}

// Four columns of kSquare rows become four rows. No shuffle leaves its 128 bits, which keeps each to one instruction.
template <class Factor, int... kLane>
ATTNPASS_INLINE void transpose_quads(const float* from, int64_t from_stride, float* to, int64_t to_stride, Factor factor,
                                     std::integer_sequence<int, kLane...>) {
  SquareRow pairs[4];
  ATTNPASS_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const SquareRow a = quads(from + i * from_stride, from_stride), b = quads(from + (i + 1) * from_stride, from_stride);
    pairs[i] = picked<(kLane / 4 * 4 + kLane % 4 / 2 + kLane % 2 * kSquare)...>(a, b);
    pairs[i + 1] = picked<(kLane / 4 * 4 + kLane % 4 / 2 + kLane % 2 * kSquare + 2)...>(a, b);
  }
  ATTNPASS_UNROLL
  for (int i = 0; i < 2; ++i) {
    store(to + 2 * i * to_stride, picked<(kLane & 2 ? kSquare + kLane - 2 : kLane)...>(pairs[i], pairs[i + 2]) * factor(2 * i));
    store(to + (2 * i + 1) * to_stride, picked<(kLane & 2 ? kSquare + kLane : kLane + 2)...>(pairs[i], pairs[i + 2]) * factor(2 * i + 1));
  }
}

// A factor that leaves every bit as it is, also in words that hold no floats.
struct Unscaled {
  template <class T>
  friend ATTNPASS_INLINE T operator*(T x, Unscaled) { return x; }
};

// Which side is gone through row by row. Rows of a tensor may evict each other, so each must be finished at once.
enum class InOrder { kReads, kWrites };

// to[c][r] = from[r][c] * factor(c)
template <InOrder kOrder, class Factor>
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows, int64_t columns, Factor factor) {
  const int64_t whole_rows = rows - rows % kSquare, whole_columns = columns - columns % 4;
  auto take = [&](int64_t r, int64_t c, auto factor_at) __attribute__((always_inline)) {
    transpose_quads(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride, factor_at,
                    std::make_integer_sequence<int, kSquare>{});
  };
  for (int64_t r = 0; kOrder == InOrder::kReads && r < whole_rows; r += kSquare) {
    _Pragma("GCC unroll 2")
    for (int64_t c = 0; c < whole_columns; c += 4) take(r, c, [&](int i) { return factor(c + i); });
  }
  for (int64_t c = 0; kOrder == InOrder::kWrites && c < whole_columns; c += 4) {
    const std::array factors{factor(c), factor(c + 1), factor(c + 2), factor(c + 3)};
    _Pragma("GCC unroll 2")
    for (int64_t r = 0; r < whole_rows; r += kSquare) take(r, c, [&](int i) { return factors[i]; });
  }
  for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c] * factor(c);
  }
}

inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows, int64_t columns,
                      float factor = 1.f) {
  if (factor == 1.f) return transpose<InOrder::kReads>(from, from_stride, to, to_stride, rows, columns, [](int64_t) { return Unscaled{}; });
  transpose<InOrder::kReads>(from, from_stride, to, to_stride, rows, columns, [factor](int64_t) { return factor; });
}

}  // namespace attnpass
