// Products for a few rows, with the features across the lanes. K and V are read once, in place and in their own type.
#pragma once

#include <utility>

#include "keys.h"

namespace attnpass {

// The rows of one head of K or V that a step visits.
template <class Element>
struct Visited {
  const Element* head;
  int64_t stride;
  const int32_t* keys;  // readable, and valid, up to a multiple of kLanes
  int count;
  const Element* operator[](int k) const { return head + keys[k] * stride; }
};

// Calls `body` with the step's rows. Those that cannot be loaded as whole vectors are copied to `spare` first.
template <class Body>
ATTNPASS_INLINE void with_visited(const Strided& from, int64_t head, int64_t size, const KeyWalk& walk, float* spare, Body body) {
  if (from.column_stride == 1 && size % kLanes == 0) {
    return with_element_type(from.dtype, [&](auto element) {
      using Element = decltype(element);
      body(Visited<Element>{static_cast<const Element*>(from.data) + head, from.row_stride, walk.keys, walk.count});
    });
  }
  const int64_t width = round_up(size, kLanes);
  int32_t order[kStep];
  for (int k = 0; k < round_up(walk.count, kLanes); ++k) order[k] = std::min(k, walk.count - 1);
  for (int k = 0; k < walk.count; ++k) {
    store(spare + (k + 1) * width - kLanes, Vec{});
    from.read(head + walk.keys[k] * from.row_stride, size, spare + k * width);
  }
  body(Visited<float>{spare, width, order, walk.count});
}

// In each four lanes: the even ones of a first vector, then those of a second.
constexpr int even_lane(int lane) { return lane / 4 * 4 + lane % 2 * 2 + (lane & 2 ? kLanes : 0); }

// Halves the number of vectors until lane i holds the sum of what was x[i].
template <int kSide, int... kLane>
ATTNPASS_INLINE Vec sum_each(Vec* x, std::integer_sequence<int, kLane...> lanes) {
  // Neighbours first, because shuffles within 128 bits are the cheap ones.
  ATTNPASS_UNROLL
  for (int i = 0; i < kLanes / kSide / 2; ++i) {
    const Vec a = x[2 * i], b = x[2 * i + 1];
    if constexpr (kSide < 4) {
      x[i] = picked<even_lane(kLane)...>(a, b) + picked<even_lane(kLane) + 1 ...>(a, b);
    } else {
      x[i] = picked<(kLane & kSide ? kLanes + kLane : kLane)...>(a, b) +
             picked<(kLane & kSide ? kLanes + kLane - kSide : kLane + kSide)...>(a, b);
    }
  }
  if constexpr (2 * kSide < kLanes) return sum_each<2 * kSide>(x, lanes);
  return x[0];
}

// Calls body<R>(first) for tiles of R rows.
template <class Body>
ATTNPASS_INLINE void each_row_tile(int rows, Body body) {
  int first = 0;
  for (; first + 4 <= rows; first += 4) body.template operator()<4>(first);
  if (rows & 2) body.template operator()<2>(first), first += 2;
  if (rows & 1) body.template operator()<1>(first);
}

// to[r][k] = rows[r] . keys[k], with rows of `to` kStep apart. `width` is a multiple of kLanes.
template <class Element>
void dot_products(const float* rows, int count, int64_t width, Visited<Element> keys, float* to) {
  each_row_tile(count, [&]<int R>(int first) __attribute__((always_inline)) {
    constexpr int kKeys = kLanes / R;
    const float* const tile = rows + first * width;
    for (int k = 0; k < keys.count; k += kKeys) {
      Vec sums[kLanes] = {};
      const Element* key[kKeys];
      ATTNPASS_UNROLL
      for (int j = 0; j < kKeys; ++j) key[j] = keys[k + j];
      // One row waits for memory, which is fastest when it is read in order.
      ATTNPASS_UNROLL
      for (int j = 0; R == 1 && j < kKeys; ++j) {
        _Pragma("GCC unroll 4")
        for (int64_t d = 0; d < width; d += kLanes) sums[j] += load(tile + d) * widen(key[j] + d);
      }
      _Pragma("GCC unroll 2")
      for (int64_t d = 0; R > 1 && d < width; d += kLanes) {
        Vec row[R];
        ATTNPASS_UNROLL
        for (int r = 0; r < R; ++r) row[r] = load(tile + r * width + d);
        ATTNPASS_UNROLL
        for (int j = 0; j < kKeys; ++j) {
          const Vec features = widen(key[j] + d);
          ATTNPASS_UNROLL
          for (int r = 0; r < R; ++r) sums[r * kKeys + j] += row[r] * features;
        }
      }
      const Vec totals = sum_each<1>(sums, std::make_integer_sequence<int, kLanes>{});
      ATTNPASS_UNROLL
      for (int r = 0; r < R; ++r) {
        std::memcpy(to + (first + r) * kStep + k, reinterpret_cast<const float*>(&totals) + r * kKeys, 4 * kKeys);
      }
    }
  });
}

// totals[r] = carry[r] * totals[r] + the sum over k of weights[r][k] * values[k]
template <class Element>
void add_weighted(const float* weights, int count, int64_t width, Visited<Element> values, const float* carry, float* totals) {
  each_row_tile(count, [&]<int R>(int first) __attribute__((always_inline)) {
    auto columns = [&]<int Vecs>(int64_t d) __attribute__((always_inline)) {
      Vec sums[R][Vecs] = {};
      const float* const weight = weights + first * kStep;
      for (int k = 0; k < values.count; ++k) {
        const Element* value = values[k] + d;
        Vec features[Vecs];
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) features[v] = widen(value + v * kLanes);
        ATTNPASS_UNROLL
        for (int r = 0; r < R; ++r) {
          ATTNPASS_UNROLL
          for (int v = 0; v < Vecs; ++v) sums[r][v] += weight[r * kStep + k] * features[v];
        }
      }
      ATTNPASS_UNROLL
      for (int r = 0; r < R; ++r) {
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) {
          float* to = totals + (first + r) * width + d + v * kLanes;
          store(to, load(to) * (carry ? carry[first + r] : 1.f) + sums[r][v]);
        }
      }
    };
    constexpr int kWide = R == 4 ? kPanelVecs : 8 / R;
    int64_t d = 0;
    for (; d + kWide * kLanes <= width; d += kWide * kLanes) columns.template operator()<kWide>(d);
    for (; kWide > 2 && d + 2 * kLanes <= width; d += 2 * kLanes) columns.template operator()<2>(d);
    for (; d < width; d += kLanes) columns.template operator()<1>(d);
  });
}

// Stores or adds to to[keys[k]] the sum over r of factors[r][k] * rows[r]. Rows of `to` hold `size` numbers.
template <bool Adds, class Element>
void outer_products(const float* factors, const float* rows, int count, int64_t size, const KeyWalk& walk, Element* to) {
  const int64_t width = round_up(size, kLanes);
  auto columns = [&]<int Vecs>(int64_t d) __attribute__((always_inline)) {
    for (int k = 0; k < walk.count; k += 2) {
      Vec sums[2][Vecs] = {};
      for (int r = 0; r < count; ++r) {
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) {
          const Vec row = load(rows + r * width + d + v * kLanes);
          sums[0][v] += factors[r * kStep + k] * row, sums[1][v] += factors[r * kStep + k + 1] * row;
        }
      }
      ATTNPASS_UNROLL
      for (int j = 0; j < 2; ++j) {
        if (k + j == walk.count) break;
        Element* total = to + walk.keys[k + j] * size + d;
        if (d + Vecs * kLanes > size) {
          for (int lane = 0; lane < size - d; ++lane) total[lane] = Element((Adds ? float(total[lane]) : 0.f) + sums[j][0][lane]);
          continue;
        }
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) narrow(total + v * kLanes, Adds ? widen(total + v * kLanes) + sums[j][v] : sums[j][v]);
      }
    }
  };
  int64_t d = 0;
  for (; d + 4 * kLanes <= size; d += 4 * kLanes) columns.template operator()<4>(d);
  for (; d < size; d += kLanes) columns.template operator()<1>(d);
}

}  // namespace attnpass
