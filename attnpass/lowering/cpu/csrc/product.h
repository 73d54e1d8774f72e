// The one matrix product behind forward and backward: broadcast scalars times a panel of vectors.
#pragma once

#include "simd.h"

namespace attnpass {

// AVX2 has 16 vector registers; AVX-512 and NEON have 32.
#if ATTNPASS_LANES == 16 || defined(__aarch64__)
constexpr int kPanelVecs = 4;
#else
constexpr int kPanelVecs = 2;
#endif
constexpr int kPanel = kPanelVecs * kLanes;
constexpr int kRegisterRows = 6;

// A matrix read one element at a time, so a transpose is a swap of strides.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows of kPanel floats.
struct Panel {
  float* data;
  int64_t stride = kPanel;
  float* row(int64_t i) const { return data + i * stride; }
  Panel from(int64_t i) const { return {row(i), stride}; }
};

template <int Rows, bool Adds>
inline void register_tile(Scalars a, Panel b, Panel c, int64_t depth, const float* carry) {
  Vec sums[Rows][kPanelVecs] = {};
  const float* column = a.data;
  const float* b_row = b.data;
  _Pragma("GCC unroll 4")
  for (int64_t j = 0; j < depth; ++j, column += a.depth_stride, b_row += b.stride) {
    Vec lanes[kPanelVecs];
    ATTNPASS_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) lanes[v] = load(b_row + v * kLanes);
    ATTNPASS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec scalar = splat(column[i * a.row_stride]);
      ATTNPASS_UNROLL
      for (int v = 0; v < kPanelVecs; ++v) sums[i][v] += scalar * lanes[v];
    }
  }
  ATTNPASS_UNROLL
  for (int v = 0; v < kPanelVecs; ++v) {
    const Vec kept = Adds && carry ? load(carry + v * kLanes) : splat(1.f);
    ATTNPASS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      float* to = c.row(i) + v * kLanes;
      store(to, Adds ? load(to) * kept + sums[i][v] : sums[i][v]);
    }
  }
}

template <bool Adds>
inline void tile_product(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, const float* carry) {
  while (rows > 0) {
    // Fewer than four rows cannot hide the latency of a multiply-add, so 8 is cut as 4 + 4.
    const int64_t taken = rows == 7 || rows == 8 ? 4 : rows < kRegisterRows ? rows : kRegisterRows;
    switch (taken) {
      case 6: register_tile<6, Adds>(a, b, c, depth, carry); break;
      case 5: register_tile<5, Adds>(a, b, c, depth, carry); break;
      case 4: register_tile<4, Adds>(a, b, c, depth, carry); break;
      case 3: register_tile<3, Adds>(a, b, c, depth, carry); break;
      case 2: register_tile<2, Adds>(a, b, c, depth, carry); break;
      default: register_tile<1, Adds>(a, b, c, depth, carry);
    }
    a.data += taken * a.row_stride;
    c = c.from(taken);
    rows -= taken;
  }
}

// c = a b
__attribute__((noinline)) inline void multiply(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth) {
  tile_product<false>(a, b, c, rows, depth, nullptr);
}

// c = carry * c + a b, with one `carry` per lane, or 1 if there is none.
__attribute__((noinline)) inline void multiply_add(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth,
                                                   const float* carry = nullptr) {
  tile_product<true>(a, b, c, rows, depth, carry);
}

}  // namespace attnpass
