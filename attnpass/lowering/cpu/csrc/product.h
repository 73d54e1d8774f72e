// The one matrix product behind forward and backward: broadcast scalars times a panel of vectors.
#pragma once

#include "arithmetic.h"
#include "lookahead.h"

namespace attnpass {

// A wider panel would compute more of the scores that a mask hides, and more lanes that stay empty.
constexpr int kPanelVecs = kLanes == 4 && kRegisters == 32 ? 4 : 2;
constexpr int kPanel = kPanelVecs * kLanes;
constexpr int kRegisterRows = kRegisters / kPanelVecs > 8 ? 8 : 6;

// A matrix read one element at a time, so a transpose is a swap of strides.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;

  Scalars from(int64_t row) const { return {data + row * row_stride, row_stride, depth_stride}; }
  Scalars transposed() const { return {data, depth_stride, row_stride}; }
};

// Rows of kPanel floats.
struct Panel {
  float* data;
  int64_t stride = kPanel;
  float* row(int64_t i) const { return data + i * stride; }
  Panel from(int64_t i) const { return {row(i), stride}; }
};

// `tiles` register tiles of `Rows` rows each. Looping here keeps the set-up out of each tile.
template <int Rows, bool Adds, class Words>
__attribute__((noinline)) void register_tiles(Scalars a, Panel b, Panel c, int64_t tiles, int64_t depth,
                                              const float* carry, Words words, Lookahead& ahead) {
  Lookahead::Cursor cursor = ahead.cursor;
  for (; tiles > 0; --tiles, a = a.from(Rows), c = c.from(Rows)) {
    Vec sums[Rows][kPanelVecs];
    auto step = [&](int64_t j, auto update) __attribute__((always_inline)) {
      Vec lanes[kPanelVecs];
      ATTNPASS_UNROLL
      for (int v = 0; v < kPanelVecs; ++v) lanes[v] = load(b.row(j) + v * kLanes);
      ATTNPASS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec scalar = Words::broadcast(a.data + j * a.depth_stride + i * a.row_stride);
        ATTNPASS_UNROLL
        for (int v = 0; v < kPanelVecs; ++v) update(sums[i][v], scalar, lanes[v]);
      }
    };
    step(0, [](Vec& sum, Vec x, Vec y) { sum = Words::times(x, y); });
    ahead.after(depth * Rows * kPanelVecs, cursor);
    _Pragma("GCC unroll 2")
    for (int64_t j = 1; j < depth; ++j) step(j, [](Vec& sum, Vec x, Vec y) { sum = Words::plus_times(sum, x, y); });
    ATTNPASS_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) {
      const Vec kept = Adds && carry ? load(carry + v * kLanes) : splat(1.f);
      ATTNPASS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        float* to = c.row(i) + v * kLanes;
        store(to, Adds ? load(to) * kept + sums[i][v] : words.finish(sums[i][v]));
      }
    }
  }
  ahead.cursor = cursor;
}

// `depth` counts words, and is at least 1.
template <bool Adds, class Words>
inline void tile_product(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, const float* carry, Words words, Lookahead& ahead) {
  auto take = [&]<int Rows>(int64_t tiles) {
    if (tiles) register_tiles<Rows, Adds>(a, b, c, tiles, depth, carry, words, ahead);
    a = a.from(tiles * Rows), c = c.from(tiles * Rows), rows -= tiles * Rows;
  };
  // Fewer than four rows cannot hide the latency of a multiply-add, so 6 + 2 is cut as 4 + 4, and 6 + 1 as 4 + 3.
  const int rest = rows % kRegisterRows;
  take.template operator()<kRegisterRows>(rows / kRegisterRows - (rows > kRegisterRows && (rest == 1 || rest == 2)));
  if (rows > 6) take.template operator()<4>(rows == 8 ? 2 : 1);
  switch (rows) {
    case 6: return take.template operator()<6>(1);
    case 5: return take.template operator()<5>(1);
    case 4: return take.template operator()<4>(1);
    case 3: return take.template operator()<3>(1);
    case 2: return take.template operator()<2>(1);
    case 1: return take.template operator()<1>(1);
  }
}

// c = a b
template <class Words = Floats>
void multiply(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, Lookahead& ahead, Words words = {}) {
  tile_product<false>(a, b, c, rows, depth, nullptr, words, ahead);
}

// c = carry * c + a b, with one `carry` per lane, or 1 if there is none.
template <class Words = Floats>
void multiply_add(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, Lookahead& ahead, const float* carry = nullptr) {
  tile_product<true>(a, b, c, rows, depth, carry, Words{}, ahead);
}

// c = a b or c += a b, by the processor's matrix unit. The rows of `a` are adjacent words.
using MatrixUnit = void (*)(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, bool adds);

// For bfloat16 pairs: c = factor * a b
inline void multiply_pairs(MatrixUnit unit, Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, Lookahead& ahead, float factor) {
  if constexpr (Pairs::kUsed) {
    if (!unit) return multiply(a, b, c, rows, depth, ahead, Pairs{factor});
  }
  unit(a, b, c, rows, depth, false);
  for (int64_t i = 0; factor != 1.f && i < rows; ++i) {
    each_vector(kPanel, [&](int lane) { store(c.row(i) + lane, load(c.row(i) + lane) * factor); });
  }
}

// For bfloat16 pairs: as multiply_add.
inline void multiply_add_pairs(MatrixUnit unit, Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, Lookahead& ahead,
                               const float* carry) {
  if constexpr (Pairs::kUsed) {
    if (!unit) return multiply_add<Pairs>(a, b, c, rows, depth, ahead, carry);
  }
  for (int64_t i = 0; carry && i < rows; ++i) {
    each_vector(kPanel, [&](int lane) { store(c.row(i) + lane, load(c.row(i) + lane) * load(carry + lane)); });
  }
  unit(a, b, c, rows, depth, true);
}

}  // namespace attnpass
