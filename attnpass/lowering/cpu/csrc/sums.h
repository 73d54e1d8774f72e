// Weighted sums of rows, with the features across the lanes. They go straight to their place, in its own type.
#pragma once

#include "groups.h"
#include "lookahead.h"

namespace attnpass {

// A sum over the keys for each row. With `carry`, which has a vector for each group, earlier sums shrink by it and stay.
template <int G>
struct OverKeys {
  static constexpr int kTile = G;
  GroupScores weights;
  const float* carry;

  int tiles() const { return weights.groups; }
  int terms(int tile) const { return weights.ends[tile]; }
  const float* first(int tile) const { return weights.of(tile); }
  static constexpr int place(int i, int term) { return term * G + i; }
  int64_t to_next_four() const { return 4 * G; }
  float kept(int tile, int i) const { return carry ? carry[tile * kLanes + i] : 1.f; }
};

// A sum over the rows for each key.
template <int G>
struct OverRows {
  static constexpr int kTile = 4;
  GroupScores weights;
  int rows, keys;

  int tiles() const { return ceil_div(keys, kTile); }
  int terms(int) const { return rows; }
  const float* first(int tile) const { return weights.data + tile * kTile * G; }
  static constexpr int place(int i, int term) { return i * G + term; }
  int64_t to_next_four() const { return weights.stride; }
  float kept(int, int) const { return 1.f; }
};

// The columns from `first` to `end`, `Vecs` vectors at a time. Only floats are added to.
template <int Vecs, class Element, class Over>
__attribute__((noinline)) void sum_columns(const Over& over, RowList from, int64_t first, int64_t end, RowList to, bool adds, Lookahead& ahead) {
  constexpr int R = Over::kTile;
  Lookahead::Cursor cursor = ahead.cursor;
  for (int64_t tile = 0, tiles = over.tiles(); tile < tiles; ++tile, to.starts += R) {
    char* const* const last = from.starts + over.terms(tile);
    for (int64_t d = first; d < end; d = opaque(d + Vecs * kLanes)) {
      Vec sums[R][Vecs] = {};
      const float* weights = over.first(tile);
      char* const* rows = from.starts;
      auto add = [&](int term) __attribute__((always_inline)) {
        const Element* const row = opaque(reinterpret_cast<const Element*>(rows[term]) + d);
        Vec weight[R];
        ATTNPASS_UNROLL
        for (int i = 0; i < R; ++i) weight[i] = in_register(splat(weights[Over::place(i, term)]));
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) {
          const Vec features = in_register(widen(row + v * kLanes));
          ATTNPASS_UNROLL
          for (int i = 0; i < R; ++i) sums[i][v] = plus_product(sums[i][v], weight[i], features);
        }
      };
      for (; rows + 4 <= last; rows = opaque(rows + 4), weights += over.to_next_four()) {
        ahead.after(4 * R * Vecs, cursor);
        add(0), add(1), add(2), add(3);
      }
      ahead.after((last - rows) * R * Vecs, cursor);
      for (; rows != last; rows = opaque(rows + 1), weights += Over::place(0, 1)) add(0);
      auto finish = [&]<bool Adds, class Result>(Result) __attribute__((always_inline)) {
        ATTNPASS_UNROLL
        for (int i = 0; i < R; ++i) {
          Result* const row = opaque(to.at<Result>(i) + d);
          const float kept = Adds ? over.kept(tile, i) : 0.f;
          ATTNPASS_UNROLL
          for (int v = 0; v < Vecs; ++v) narrow(row + v * kLanes, Adds ? widen(row + v * kLanes) * kept + sums[i][v] : sums[i][v]);
        }
      };
      if (adds) {
        finish.template operator()<true>(float{});
      } else {
        with_element_type(to.dtype, [&](auto result) __attribute__((always_inline)) { finish.template operator()<false>(result); });
      }
    }
  }
  ahead.cursor = cursor;
}

template <class Element, class Over>
void typed_sums(const Over& over, RowList from, int64_t width, RowList to, bool adds, Lookahead& ahead) {
  constexpr int kWide = Over::kTile < 4 ? 8 / Over::kTile : kPanelVecs;
  int64_t d = 0;
  auto take = [&]<int Vecs>() {
    const int64_t end = width & -(Vecs * kLanes);
    if (d < end) sum_columns<Vecs, Element>(over, from, d, end, to, adds, ahead), d = end;
  };
  take.template operator()<kWide>();
  if constexpr (kWide > 4) take.template operator()<4>();
  take.template operator()<2>(), take.template operator()<1>();
}

// The output, or the gradient of Q, for some rows.
class RowTotals {
 public:
  explicit RowTotals(int64_t size) : size_(size), width_(round_up(size, kLanes)), totals_(kMostRows * width_) {}

  void clear() { state_ = kEmpty; }
  bool is_empty() const { return state_ == kEmpty; }
  bool can_skip_totals() const { return size_ == width_; }
  float* row(int i) const { return totals_ + i * width_; }

  template <int G>
  void add(OverKeys<G> over, RowList from, Lookahead& ahead) {
    if (is_empty()) starts_.of(totals_, width_, over.tiles() * G);
    sum(over, from, starts_.list(Dtype::kFloat32), ahead), state_ = kHeld;
  }

  // For a first step that is also the last.
  template <int G>
  void write_at_once(OverKeys<G> over, RowList from, const Rows& rows, const Strided& to, Lookahead& ahead) {
    sum(over, from, starts_.of(to, rows, totals_), ahead), state_ = kWritten;
  }

  // Makes `row` valid, unless the rows have been written.
  void close(int rows) {
    if (is_empty()) std::fill_n(+totals_, rows * width_, 0.f), state_ = kHeld;
  }

  void write(const Rows& rows, const Strided& to, const float* factors = nullptr) {
    close(rows.count());
    for (int h = 0; state_ == kHeld && h < rows.heads; ++h) {
      const int first = h * rows.queries;
      to.write_rows(rows.offset(to) + h * to.head_stride, rows.queries, size_, row(first), width_, factors ? factors + first : nullptr);
    }
  }

 private:
  template <int G>
  void sum(OverKeys<G> over, RowList from, RowList to, Lookahead& ahead) const {
    with_element_type(from.dtype, [&]<class Element>(Element) { typed_sums<Element>(over, from, width_, to, !is_empty(), ahead); });
  }

  const int64_t size_, width_;
  Scratch totals_;
  RowStarts starts_;
  enum { kEmpty, kHeld, kWritten } state_ = kEmpty;
};

}  // namespace attnpass
