// Products for a few rows, with the features across the lanes. K and V are read once, in place and in their own type.
#pragma once

#include <array>
#include <utility>

#include "keys.h"

namespace attnpass {

// The rows of one head of K or V that a step visits.
template <class Element>
struct Visited {
  const Element* head;
  int64_t stride;
  const int32_t* keys;  // readable, and valid, for kLanes more
  int count;
  int64_t ahead;  // from a row to one that will soon be wanted, or zero

  const Element* operator[](int k) const { return head + keys[k] * stride; }
  ATTNPASS_INLINE void prefetch(int first, int end, int64_t width) const {
    for (int k = first; ahead && k < std::min(end, count); ++k) prefetch_bytes((*this)[k], ahead * sizeof(Element), width * sizeof(Element));
  }
};

// The rows of K or V that a step visits. They are read in place, unless they cannot be loaded as whole vectors or
// have so many `readers` that it pays to widen them once.
class HeadRows {
 public:
  HeadRows(const Strided& from, int64_t size, int64_t ahead, int64_t readers)
      : from_(from), size_(size), width_(round_up(size, kLanes)), ahead_(ahead),
        in_place_(from.column_stride == 1 && size == width_ && (from.dtype == Dtype::kFloat32 || readers <= 8)),
        copies_(in_place_ ? 0 : kStep * width_) {}

  void turn_to(int64_t b, int64_t kv_head) { head_ = from_.offset(b, kv_head, 0); }

  void take(const KeyWalk& walk) {
    keys_ = in_place_ ? walk.keys : order_;
    if (in_place_) return;
    for (int k = 0; k < walk.count + kLanes; ++k) order_[k] = std::min(k, walk.count - 1);
    const int run = walk.adjacent() ? walk.count : 1;
    for (int k = 0; k < walk.count; k += run) {
      from_.read_rows(head_ + walk.keys[k] * from_.row_stride, run, size_, copies_ + k * width_, width_, 1.f, ahead_);
    }
  }

  template <class Body>
  ATTNPASS_INLINE void visit(int first, int count, Body body) const {
    if (!in_place_) return body(Visited<float>{copies_, width_, keys_ + first, count, 0});
    with_element_type(from_.dtype, [&]<class Element>(Element) {
      const auto* head = static_cast<const Element*>(from_.data) + head_;
      body(Visited<Element>{head, from_.row_stride, keys_ + first, count, first ? 0 : ahead_});
    });
  }

 private:
  const Strided& from_;
  const int64_t size_, width_, ahead_;
  const bool in_place_;
  Scratch copies_;
  int64_t head_ = 0;
  const int32_t* keys_ = nullptr;
  int32_t order_[kStep + kLanes];
};

// The `carry` that keeps earlier sums as they are.
constexpr auto kOnes = [] {
  std::array<float, kBlock> ones;
  ones.fill(1.f);
  return ones;
}();

// Where the score of a row and a key lies.
struct ByRow {
  static constexpr int64_t kRow = kStep, kKey = 1;
};
template <int64_t kStride>
struct ByKey {
  static constexpr int64_t kRow = 1, kKey = kStride;
};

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

// The scores of R rows and the kLanes / R keys from `k` on.
template <class Layout, int R, class Element>
ATTNPASS_INLINE void dot_tile(const float* rows, int64_t width, const Visited<Element>& keys, int k, float* to) {
  constexpr int kKeys = kLanes / R;
  constexpr bool kByRow = Layout::kKey == 1;
  Vec sums[kLanes] = {};
  const Element* key[kKeys];
  ATTNPASS_UNROLL
  for (int j = 0; j < kKeys; ++j) key[j] = keys[k + j];
  // One row waits for memory, which is fastest when it is read in order.
  ATTNPASS_UNROLL
  for (int j = 0; R == 1 && j < kKeys; ++j) {
    _Pragma("GCC unroll 4")
    for (int64_t d = 0; d < width; d += kLanes) sums[j] += load(rows + d) * widen(key[j] + d);
  }
  _Pragma("GCC unroll 2")
  for (int64_t d = 0; R > 1 && d < width; d += kLanes) {
    Vec row[R];
    ATTNPASS_UNROLL
    for (int r = 0; r < R; ++r) row[r] = in_register(load(rows + r * width + d));
    ATTNPASS_UNROLL
    for (int j = 0; j < kKeys; ++j) {
      const Vec features = in_register(widen(key[j] + d));
      ATTNPASS_UNROLL
      for (int r = 0; r < R; ++r) sums[kByRow ? r * kKeys + j : j * R + r] += row[r] * features;
    }
  }
  const Vec totals = sum_each<1>(sums, kAllLanes);
  constexpr int kRun = kByRow ? kKeys : R;
  ATTNPASS_UNROLL
  for (int i = 0; i < kLanes / kRun; ++i) {
    float* const run = to + k * Layout::kKey + i * (kByRow ? Layout::kRow : Layout::kKey);
    std::memcpy(run, reinterpret_cast<const float*>(&totals) + i * kRun, 4 * kRun);
  }
}

// to(r, k) = rows[r] . keys[k]. `width` is a multiple of kLanes. By key, the rows are taken four at a time.
template <class Layout, class Element>
void dot_products(const float* rows, int count, int64_t width, Visited<Element> keys, float* to) {
  auto tile = [&]<int R>(int first) __attribute__((always_inline)) {
    for (int k = 0; k < keys.count; k += kLanes / R) {
      if (first == 0) keys.prefetch(k, k + kLanes / R, width);
      dot_tile<Layout, R>(rows + first * width, width, keys, k, to + first * Layout::kRow);
    }
  };
  if constexpr (Layout::kKey == 1) return each_row_tile(count, tile);
  for (int first = 0; first < count; first += 4) tile.template operator()<4>(first);
}

// totals[r] = carry[r] * totals[r] + the sum over k of weights(r, k) * values[k]. Without `carry`, the sum alone.
template <class Layout, class Element>
void add_weighted(const float* weights, int count, int64_t width, Visited<Element> values, const float* carry, float* totals) {
  // The fetches are spread over the passes, as a burst of them would stall.
  const int per_pass = ceil_div(values.count * kPanel, width * (count > 4 ? count / 4 : 1)) * (count < 4 ? 8 / kPanelVecs : 1);
  int fetched = 0;
  each_row_tile(count, [&]<int R>(int first) __attribute__((always_inline)) {
    auto columns = [&]<int Vecs>(int64_t d) __attribute__((always_inline)) {
      values.prefetch(fetched, fetched + per_pass, width), fetched += per_pass;
      Vec sums[R][Vecs] = {};
      const float* weight = weights + first * Layout::kRow;
      _Pragma("GCC unroll 2")
      for (int k = 0; k < values.count; ++k, weight += Layout::kKey) {
        const Element* value = values[k] + d;
        Vec features[Vecs];
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) features[v] = R == 1 ? widen(value + v * kLanes) : in_register(widen(value + v * kLanes));
        ATTNPASS_UNROLL
        for (int r = 0; r < R; ++r) {
          ATTNPASS_UNROLL
          for (int v = 0; v < Vecs; ++v) sums[r][v] += weight[r * Layout::kRow] * features[v];
        }
      }
      ATTNPASS_UNROLL
      for (int r = 0; r < R; ++r) {
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) {
          float* to = totals + (first + r) * width + d + v * kLanes;
          store(to, carry ? load(to) * carry[first + r] + sums[r][v] : sums[r][v]);
        }
      }
    };
    constexpr int kWide = R == 4 ? kPanelVecs : 8 / R;
    int64_t d = 0;
    for (; d + kWide * kLanes <= width; d += kWide * kLanes) columns.template operator()<kWide>(d);
    for (; kWide > 4 && d + 4 * kLanes <= width; d += 4 * kLanes) columns.template operator()<4>(d);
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
