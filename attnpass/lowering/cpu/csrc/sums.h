// Weighted sums of rows, with the features across the lanes. They go straight to their place, in its own type.
#pragma once

#include "groups.h"
#include "lookahead.h"

namespace attnpass {

// A sum over the keys for each row, `R` rows of a group of `size` at a time.
// With `carry`, which has a vector for each group, earlier sums shrink by it and stay.
template <int R>
struct OverKeys {
  static constexpr int kTile = R;
  GroupScores weights;
  const float* carry;
  int64_t size;

  int tiles() const { return weights.groups; }
  int terms(int tile) const { return weights.ends[tile]; }
  const float* first(int tile) const { return weights.of(tile); }
  int64_t place(int i, int term) const { return term * (R > 2 ? 4 : size) + i; }
  int64_t to_next_four() const { return place(0, 4); }
  float kept(int tile, int i) const { return carry ? carry[tile * kLanes + i] : 1.f; }
};

// The same for rows of bfloat16, with the weights of each two keys joined into a pair.
// Where nothing is added to, `carry` scales the new sums.
struct OverPairedKeys : OverKeys<4> {
  int64_t to_next_four() const { return place(0, 2); }
};

// A sum over the rows, in groups of four, for each key.
struct OverRows {
  static constexpr int kTile = 4;
  GroupScores weights;
  int rows, keys;

  int tiles() const { return ceil_div(keys, kTile); }
  int terms(int) const { return rows; }
  const float* first(int tile) const { return weights.data + tile * kTile * 4; }
  static constexpr int place(int i, int term) { return i * 4 + term; }
  int64_t to_next_four() const { return weights.stride; }
  float kept(int, int) const { return 1.f; }
};

// The columns from `first` to `end`, `Vecs` vectors at a time. Only floats are added to.
template <int Vecs, class Element, class Over>
__attribute__((noinline)) void sum_columns(const Over over, RowList from, int64_t first, int64_t end, RowList to, bool adds,
                                           Lookahead& ahead) {
  constexpr int R = Over::kTile;
  constexpr bool kSplits = kCanSplit<Element> && Vecs > 1, kPaired = std::is_same_v<Over, OverPairedKeys>;
  Lookahead::Cursor cursor = ahead.cursor;
  for (int64_t tile = 0, tiles = over.tiles(); tile < tiles; ++tile, to.starts += R) {
    char* const* const last = from.starts + over.terms(tile);
    for (int64_t d = first; d < end; d = opaque(d + Vecs * kLanes)) {
      Vec sums[R][Vecs];
      clear(sums);
      const float* weights = over.first(tile);
      char* const* rows = from.starts;
      auto add = [&](int term) __attribute__((always_inline)) {
        const Element* const row = opaque(reinterpret_cast<const Element*>(rows[term]) + d);
        Vec weight[R];
        ATTNPASS_UNROLL
        for (int i = 0; i < R; ++i) weight[i] = in_register(splat(weights[over.place(i, term)]));
        each_widened<Vecs, kSplits>(row, [&](int v, Vec features) __attribute__((always_inline)) {
          ATTNPASS_UNROLL
          for (int i = 0; i < R; ++i) sums[i][v] = plus_product(sums[i][v], weight[i], features);
        });
      };
      auto add_pair = [&](int pair, bool has_second) __attribute__((always_inline)) {
        auto row = [&](int term) { return opaque(reinterpret_cast<const Element*>(rows[2 * pair + term]) + d); };
        Vec weight[R], features[Vecs];
        ATTNPASS_UNROLL
        for (int i = 0; i < R; ++i) weight[i] = in_register(Pairs::broadcast(weights + over.place(i, pair)));
        const Element *const first = row(0), *const second = row(has_second);
        ATTNPASS_UNROLL
        for (int v = 0; kSplits && v < Vecs; v += 2) {
          Pairs::zip(load(first + v * kLanes), has_second ? load(second + v * kLanes) : Vec{}, features + v);
        }
        if (!kSplits) features[0] = Pairs::truncated(widen(first), has_second ? widen(second) : Vec{});
        ATTNPASS_UNROLL
        for (int n = 0; n < Vecs * R; ++n) sums[n % R][n / R] =
            Pairs::plus_times_in_place(sums[n % R][n / R], weight[n % R], features[n / R]);
      };
      for (; rows + 4 <= last; rows = opaque(rows + 4), weights += over.to_next_four()) {
        ahead.after(4 * R * Vecs >> kPaired, cursor);
        kPaired ? (add_pair(0, true), add_pair(1, true)) : (add(0), add(1), add(2), add(3));
      }
      ahead.after((last - rows) * R * Vecs >> kPaired, cursor);
      for (; rows < last; rows = opaque(rows + 1 + kPaired), weights += over.place(0, 1)) kPaired ? add_pair(0, rows + 1 < last) : add(0);
      ATTNPASS_UNROLL
      for (int i = 0; i < R; ++i) {
        ATTNPASS_UNROLL
        for (int v = 0; kSplits && v < Vecs; v += 2) rejoin<kPaired ? 4 : 1>(sums[i][v], sums[i][v + 1]);
      }
      auto finish = [&]<bool Adds, class Result>(Result) __attribute__((always_inline)) {
        ATTNPASS_UNROLL
        for (int i = 0; i < R; ++i) {
          Result* const row = opaque(to.at<Result>(i) + d);
          const float kept = Adds || kPaired ? over.kept(tile, i) : 0.f;
          ATTNPASS_UNROLL
          for (int v = 0; Adds && v < Vecs; ++v) sums[i][v] += widen(row + v * kLanes) * kept;
          ATTNPASS_UNROLL
          for (int v = 0; kPaired && !Adds && v < Vecs; ++v) sums[i][v] *= kept;
          narrow_all(row, sums[i]);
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
  constexpr int kWide = Over::kTile == 1 ? 8 : Over::kTile == 2 || (Over::kTile == 3 && !kCanSplit<Element>) ? 4 : kRegisters / 8;
  int64_t d = 0;
  auto take = [&]<int Vecs>() {
    const int64_t end = width & -(Vecs * kLanes);
    if (d < end) sum_columns<Vecs, Element>(over, from, d, end, to, adds, ahead), d = end;
  };
  // One row of floats waits for memory, which a second pass for the last columns would leave idle.
  if constexpr (Over::kTile == 1 && std::is_same_v<Element, float>) {
    if (width == 5 * kLanes) return sum_columns<5, Element>(over, from, 0, width, to, adds, ahead);
    if (width == 6 * kLanes) return sum_columns<6, Element>(over, from, 0, width, to, adds, ahead);
  }
  take.template operator()<kWide>();
  if constexpr (kWide > 4) take.template operator()<4>();
  take.template operator()<2>(), take.template operator()<1>();
}

// With so few terms a tile would be all set-up. Their weights stay in registers instead, and the sums are written in order.
constexpr int kFewTerms = 5;

// Where the weight of each term of each sum is. Sums and terms both come in fours.
struct FewWeights {
  const float* data;
  int64_t to_next_sum, to_next_four_sums, to_next_term, to_next_four_terms;
};

template <int Terms, bool Adds, class Result>
__attribute__((noinline)) void short_sums(FewWeights weights, int count, RowList from, int64_t width, RowList to, Lookahead& ahead) {
  Lookahead::Cursor cursor = ahead.cursor;
  const float* rows[Terms];
  ATTNPASS_UNROLL
  for (int term = 0; term < Terms; ++term) rows[term] = from.at<float>(term);
  for (int64_t first = 0; first < count; first += 2) {
    const float* const corner = weights.data + (first >> 2) * weights.to_next_four_sums + (first & 2) * weights.to_next_sum;
    Vec weight[2][Terms];
    ATTNPASS_UNROLL
    for (int n = 0; n < 2 * Terms; ++n) {
      const int i = n / Terms, term = n % Terms;
      weight[i][term] = splat(corner[i * weights.to_next_sum + term % 4 * weights.to_next_term + term / 4 * weights.to_next_four_terms]);
    }
    Result* const results[] = {to.at<Result>(first), to.at<Result>(first + 1)};
    auto take = [&]<int Vecs>(int64_t d) __attribute__((always_inline)) {
      Vec sums[2][Vecs];
      ATTNPASS_UNROLL
      for (int n = 0; n < Vecs * Terms; ++n) {
        const int v = n / Terms, term = n % Terms;
        const Vec features = in_register(load(rows[term] + d + v * kLanes));
        ATTNPASS_UNROLL
        for (int i = 0; i < 2; ++i) sums[i][v] = term ? plus_product(sums[i][v], weight[i][term], features) : weight[i][term] * features;
      }
      ATTNPASS_UNROLL
      for (int i = 0; i < 2; ++i) {
        for (int v = 0; Adds && v < Vecs; ++v) sums[i][v] += widen(results[i] + d + v * kLanes);
        narrow_all(results[i] + d, sums[i]);
      }
    };
    int64_t d = 0;
    for (; d + 2 * kLanes <= width; d = opaque(d + 2 * kLanes)) ahead.after(4 * Terms, cursor), take.template operator()<2>(d);
    if (d < width) take.template operator()<1>(d);
  }
  ahead.cursor = cursor;
}

// `from` holds floats.
template <int Terms = kFewTerms>
void sums_of_few(int terms, const FewWeights& weights, int count, RowList from, int64_t width, RowList to, bool adds, Lookahead& ahead) {
  if constexpr (Terms > 1) {
    if (terms < Terms) return sums_of_few<Terms - 1>(terms, weights, count, from, width, to, adds, ahead);
  }
  if (adds) return short_sums<Terms, true, float>(weights, count, from, width, to, ahead);
  with_element_type(to.dtype, [&]<class Result>(Result) { short_sums<Terms, false, Result>(weights, count, from, width, to, ahead); });
}

// For each of `keys` keys, the sum of `rows` rows of floats, which lie in groups of `size`.
inline void sum_over_rows(const GroupScores& weights, int size, int rows, int keys, RowList from, int64_t width, RowList to, bool adds,
                          Lookahead& ahead) {
  if (rows > kFewTerms) return typed_sums<float>(OverRows{weights, rows, keys}, from, width, to, adds, ahead);
  sums_of_few(rows, {weights.data, size, 4 * size, 1, weights.stride}, keys, from, width, to, adds, ahead);
}

}  // namespace attnpass
