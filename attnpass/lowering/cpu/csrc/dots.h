// The dot products of a few rows with a step's keys, which are read once and in place.
#pragma once

#include "groups.h"
#include "lookahead.h"

namespace attnpass {

// In each four lanes: the even ones of a first vector, then those of a second.
constexpr int even_lane(int lane) { return lane / 4 * 4 + lane % 2 * 2 + (lane & 2 ? kLanes : 0); }

// Halves N vectors until one is left, which holds the sum of each N neighbouring lanes of them all.
// With N = kLanes, lane i holds the sum of x[i].
template <int N, int kSide = 1>
ATTNPASS_INLINE Vec sum_each(Vec* x) {
  if constexpr (kSide == N) {
    return x[0];
  } else {
    // Neighbours first, because shuffles within 128 bits are the cheap ones.
    constexpr auto kKept = [](int lane) { return kSide < 4 ? even_lane(lane) : lane & kSide ? kLanes + lane : lane; };
    constexpr auto kAdded = [](int lane) { return kSide < 4 ? even_lane(lane) + 1 : lane & kSide ? kLanes + lane - kSide : lane + kSide; };
    ATTNPASS_UNROLL
    for (int i = 0; i < N / kSide / 2; ++i) x[i] = mapped<kKept>(x[2 * i], x[2 * i + 1]) + mapped<kAdded>(x[2 * i], x[2 * i + 1]);
    return sum_each<N, 2 * kSide>(x);
  }
}

// Four rows leave no registers for that.
template <int G, class Element>
constexpr bool kSplitsKeys = G < 4 && kCanSplit<Element>;

// With the features across the lanes, keys of any type are widened in a register. Each score needs a sum of all lanes.
template <int G, class Element>
void dots_by_feature(const float* rows, int64_t width, RowList keys, GroupScores to, Lookahead& ahead) {
  // One row of floats waits for memory, which is fastest when it is read in order.
  constexpr int kKeys = kLanes / G, kAtOnce = G == 1 && sizeof(Element) == 4 ? 1 : kKeys;
  Lookahead::Cursor cursor = ahead.cursor;
  for (int group = 0; group < to.groups; ++group, rows += G * width) {
    for (int k = 0, end = to.ends[group]; k < end; k += kKeys) {
      Vec totals[kLanes];
      ATTNPASS_UNROLL
      for (int first = 0; first < kKeys; first += kAtOnce) {
        Vec sums[kAtOnce][G] = {};
        const Element* key[kAtOnce];
        ATTNPASS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) key[j] = keys.at<Element>(k + first + j);
        const float* row = rows;
        int64_t d = 0;
        auto add = [&]<int Vecs>(int at) __attribute__((always_inline)) {
          Vec x[Vecs][G];
          ATTNPASS_UNROLL
          for (int n = 0; n < Vecs * G; ++n) x[n / G][n % G] = in_register(load(row + (at * G + n) * kLanes));
          ATTNPASS_UNROLL
          for (int j = 0; j < kAtOnce; ++j) {
            each_widened<Vecs, (Vecs > 1)>(key[j] + d + at * kLanes, [&](int v, Vec features) __attribute__((always_inline)) {
              ATTNPASS_UNROLL
              for (int r = 0; r < G; ++r) sums[j][r] = plus_product(sums[j][r], x[v][r], features);
            });
          }
        };
        auto add_two = [&](int at) __attribute__((always_inline)) {
          if constexpr (kSplitsKeys<G, Element>) {
            add.template operator()<2>(at);
          } else {
            add.template operator()<1>(at), add.template operator()<1>(at + 1);
          }
        };
        for (; d + 4 * kLanes <= width; d += 4 * kLanes, row = opaque(row + 4 * G * kLanes)) {
          ahead.after(4 * G * kAtOnce, cursor);
          add_two(0), add_two(2);
        }
        if (width & 2 * kLanes) ahead.after(2 * G * kAtOnce, cursor), add_two(0), d += 2 * kLanes, row += 2 * G * kLanes;
        if (width & kLanes) ahead.after(G * kAtOnce, cursor), add.template operator()<1>(0);
        ATTNPASS_UNROLL
        for (int n = 0; n < kAtOnce * G; ++n) totals[first * G + n] = sums[n / G][n % G];
      }
      store(to.of(group) + k * G, sum_each<kLanes>(totals));
    }
  }
  ahead.cursor = cursor;
}

// A quad is a group of four rows, laid so that a vector holds a run of neighbouring features of each.
// Few lanes are then left to be summed.
constexpr int kQuadFeatures = kLanes / 4;

ATTNPASS_INLINE Vec repeated_run(const float* features) {
  if constexpr (kQuadFeatures == 1) return splat(*features);
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));
#if defined(__AVX2__) && ATTNPASS_LANES == 8
  return (Vec)(Doubles)_mm256_set1_pd(load<double>(features));
#elif defined(__AVX512F__) && ATTNPASS_LANES == 16
  return _mm512_broadcast_f32x4(load<__m128>(features));
#else
  Vec x;
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = features[lane % kQuadFeatures];
  return x;
#endif
}

// The scores of `Quads` groups, for the keys from `k` to `end`. Tiles of `Keys` go first, and smaller ones finish.
template <int Quads, int Keys>
ATTNPASS_INLINE void quad_tiles(const float* quads, int64_t width, RowList keys, int64_t k, int64_t end, float* to, int64_t stride,
                                const Lookahead& ahead, Lookahead::Cursor& cursor) {
  for (; k + Keys - kQuadFeatures < end; k = opaque(k + Keys)) {
    Vec sums[Quads][Keys] = {};
    const float *key[Keys], *quad[Quads];
    ATTNPASS_UNROLL
    for (int j = 0; j < Keys; ++j) key[j] = keys.at<float>(k + j);
    ATTNPASS_UNROLL
    for (int q = 0; q < Quads; ++q) quad[q] = quads + 4 * q * width;
    int64_t d = 0;
    do {
      ahead.after(4 * Quads * Keys, cursor);
      ATTNPASS_UNROLL
      for (int run = 0; run < kLanes; run += kQuadFeatures) {
        Vec rows[Quads];
        ATTNPASS_UNROLL
        for (int q = 0; q < Quads; ++q) rows[q] = in_register(load(quad[q] + 4 * run));
        ATTNPASS_UNROLL
        for (int j = 0; j < Keys; ++j) {
          const Vec features = in_register(repeated_run(key[j] + d + run));
          ATTNPASS_UNROLL
          for (int q = 0; q < Quads; ++q) sums[q][j] = plus_product(sums[q][j], rows[q], features);
        }
      }
      ATTNPASS_UNROLL
      for (int q = 0; q < Quads; ++q) quad[q] += 4 * kLanes;
    } while ((d += kLanes) < width);
    constexpr auto kByKey = [](int lane) { return lane % 4 * kQuadFeatures / 4 * 4 + lane / 4 * (4 / kQuadFeatures) + lane % (4 / kQuadFeatures); };
    float* scores = to + 4 * k;
    ATTNPASS_UNROLL
    for (int q = 0; q < Quads; ++q, scores = opaque(scores + stride)) {
      ATTNPASS_UNROLL
      for (int j = 0; j < Keys; j += kQuadFeatures) {
        const Vec totals = sum_each<kQuadFeatures>(sums[q] + j);
        store(scores + 4 * j, mapped<kByKey>(totals, totals));
      }
    }
  }
  if constexpr (Keys > kQuadFeatures) quad_tiles<Quads, Keys / 2>(quads, width, keys, k, end, to, stride, ahead, cursor);
}

template <int Quads>
__attribute__((noinline)) void quad_rows(const float* quads, int64_t width, RowList keys, const GroupScores& to, int first, Lookahead& ahead) {
  constexpr int kKeys = Quads == 1 ? 8 : (Quads == 4 ? 1 : 2) * kPanelVecs;  // at least eight sums, to hide their latency
  int end = 0;
  ATTNPASS_UNROLL
  for (int q = 0; q < Quads; ++q) end = std::max(end, to.ends[first + q]);
  Lookahead::Cursor cursor = ahead.cursor;
  quad_tiles<Quads, kKeys>(quads + 4 * first * width, width, keys, 0, end, to.of(first), to.stride, ahead, cursor);
  ahead.cursor = cursor;
}

inline void dots_by_quad(const float* quads, int64_t width, RowList keys, const GroupScores& to, Lookahead& ahead) {
  int first = 0;
  auto take = [&]<int Quads>() { quad_rows<Quads>(quads, width, keys, to, first, ahead), first += Quads; };
  // Smaller tiles follow a mask more closely, and larger ones read the keys less often.
  if (to.ends[0] != to.ends[to.groups - 1]) {
    while (to.groups - first == 2 || to.groups - first > 3) take.template operator()<2>();
  }
  while (to.groups - first == 4 || to.groups - first > 5) take.template operator()<4>();
  if (to.groups - first >= 3) take.template operator()<3>();
  if (to.groups - first == 2) take.template operator()<2>();
  if (to.groups - first == 1) take.template operator()<1>();
}

// Some rows of Q or of the output's gradient, laid out for their dot products.
class RowOperand {
 public:
  explicit RowOperand(int64_t size) : width_(round_up(size, kLanes)), data_(kMostRows * width_), batch_(std::clamp<int64_t>(2048 / width_ / 8 * 8, 8, 64)), widened_(batch_ * width_) {
    std::fill_n(+widened_, batch_ * width_, 0.f), widened_starts_.of(widened_, width_, batch_);
  }

  template <int G>
  void lay(RowList rows, int groups, float factor, bool in_quads) {
    in_quads_ = in_quads, is_split_ = false;
    with_element_type(rows.dtype, [&, width = width_, to = +data_]<class Element>(Element) mutable {
      for (int group = 0; group < groups; ++group, to += G * width) {
        const Element* from[G];
        for (int r = 0; r < G; ++r) from[r] = rows.at<Element>(group * G + r);
        for (int64_t d = 0; d < width; d += kLanes) {
          Vec x[G];
          for (int r = 0; r < G; ++r) x[r] = widen(from[r] + d) * factor;
          if (G == 4 && in_quads) interleave<G, kQuadFeatures>(x);
          for (int r = 0; r < G; ++r) store(to + G * d + r * kLanes, x[r]);
        }
      }
    });
  }

  template <int G>
  void dots(RowList keys, GroupScores to, Lookahead& ahead) {
    if (in_quads_) return keys.dtype == Dtype::kFloat32 ? dots_by_quad(data_, width_, keys, to, ahead) : widen_for_quads(keys, to, ahead);
    with_element_type(keys.dtype, [&]<class Element>(Element) {
      if (kSplitsKeys<G, Element> && !std::exchange(is_split_, true)) split_rows<G>();
      dots_by_feature<G, Element>(data_, width_, keys, to, ahead);
    });
  }

 private:
  // A few keys at a time, whose copies then stay in the nearest cache.
  void widen_for_quads(RowList keys, const GroupScores& to, Lookahead& ahead) {
    const int count = *std::max_element(to.ends, to.ends + to.groups);
    for (int first = 0; first < count; first += batch_) {
      with_element_type(keys.dtype, [&, width = width_]<class Element>(Element) {
        for (int k = 0; k < std::min(batch_, count - first); ++k) {
          const Element* const from = keys.at<Element>(first + k);
          float* const copy = widened_ + k * width;
          each_vector(width, [&](int64_t d) { store(copy + d, widen(from + d)); });
        }
      });
      int ends[kMostGroups];
      for (int group = 0; group < to.groups; ++group) ends[group] = std::min(to.ends[group] - first, batch_);
      dots_by_quad(data_, width_, widened_starts_.list(Dtype::kFloat32), {to.data + 4 * first, to.groups, to.stride, ends}, ahead);
    }
  }

  template <int G>
  void split_rows() {
    for (float* row = data_; row + 2 * G * kLanes <= data_ + G * width_; row += 2 * G * kLanes) {
      for (int r = 0; r < G; ++r) {
        Vec a = load(row + r * kLanes), b = load(row + (G + r) * kLanes);
        split(a, b), store(row + r * kLanes, a), store(row + (G + r) * kLanes, b);
      }
    }
  }

  const int64_t width_;
  Scratch data_;
  const int batch_;
  Scratch widened_;
  RowStarts widened_starts_;
  bool in_quads_ = false, is_split_ = false;
};

}  // namespace attnpass
