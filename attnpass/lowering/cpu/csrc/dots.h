// The dot products of a few rows with a step's keys.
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

// Adds `Vecs` vectors of features, from `d` on, to the sums of each key with each row. Two hold the even and the odd features.
// The side that needs fewer registers stays in them.
template <int Vecs, class Words, int Keys, int G, class Element>
ATTNPASS_INLINE void add_features(Vec (&sums)[Keys][G], const float* rows, const Element* const (&keys)[Keys], int64_t d) {
  constexpr bool kHoldsKeys = Keys < G;
  auto row = [&](int n) __attribute__((always_inline)) { return in_register(load(rows + n * kLanes)); };
  Vec held[Vecs][kHoldsKeys ? Keys : G];
  ATTNPASS_UNROLL
  for (int n = 0; n < (kHoldsKeys ? 0 : Vecs * G); ++n) held[n / G][n % G] = row(n);
  ATTNPASS_UNROLL
  for (int j = 0; j < Keys; ++j) {
    each_widened<Vecs, (Vecs > 1)>(keys[j] + d, [&](int v, Vec features) __attribute__((always_inline)) {
      if constexpr (kHoldsKeys) held[v][j] = features;
      ATTNPASS_UNROLL
      for (int r = 0; r < (kHoldsKeys ? 0 : G); ++r) sums[j][r] = Words::plus_times_in_place(sums[j][r], held[v][r], features);
    });
  }
  ATTNPASS_UNROLL
  for (int n = 0; n < (kHoldsKeys ? Vecs * G : 0); ++n) {
    const Vec x = row(n);
    ATTNPASS_UNROLL
    for (int j = 0; j < Keys; ++j) sums[j][n % G] = Words::plus_times_in_place(sums[j][n % G], x, held[n / G][j]);
  }
}

// With the features across the lanes, keys of any type are widened in a register. Each score needs a sum of all lanes.
template <int G, class Element, class Words>
__attribute__((noinline)) void dots_by_feature(const float* rows, int64_t width, RowList keys, GroupScores to, Words words,
                                               Lookahead& ahead) {
  // One row of floats waits for memory, which is fastest when it is read in order.
  constexpr int kKeys = kLanes / G, kAtOnce = G == 1 && sizeof(Element) == 4 && std::is_same_v<Words, Floats> ? 1 : kKeys;
  Lookahead::Cursor cursor = ahead.cursor;
  for (int group = 0; group < to.groups; ++group, rows += G * width) {
    for (int k = 0, end = to.ends[group]; k < end; k += kKeys) {
      Vec totals[kLanes];
      ATTNPASS_UNROLL
      for (int first = 0; first < kKeys; first += kAtOnce) {
        Vec sums[kAtOnce][G];
        clear(sums);
        const Element* key[kAtOnce];
        ATTNPASS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) key[j] = keys.at<Element>(k + first + j);
        const float* row = rows;
        int64_t d = 0;
        auto add = [&]<int Vecs>() __attribute__((always_inline)) {
          constexpr int kEach = Vecs > 1 && kCanSplit<Element> ? 2 : 1;
          ahead.after(Vecs * G * kAtOnce, cursor);
          ATTNPASS_UNROLL
          for (int v = 0; v < Vecs; v += kEach) add_features<kEach, Words>(sums, row + v * G * kLanes, key, d + v * kLanes);
          d += Vecs * kLanes, row = opaque(row + Vecs * G * kLanes);
        };
        while (d + 4 * kLanes <= width) add.template operator()<4>();
        if (__builtin_expect(d < width, 0)) {
          if (width & 2 * kLanes) add.template operator()<2>();
          if (width & kLanes) add.template operator()<1>();
        }
        ATTNPASS_UNROLL
        for (int n = 0; n < kAtOnce * G; ++n) totals[first * G + n] = sums[n / G][n % G];
      }
      store(to.of(group) + k * G, words.finish(sum_each<kLanes>(totals)));
    }
  }
  ahead.cursor = cursor;
}

// A quad is a group of four rows, laid so that a vector holds a run of neighbouring features of each.
// Few lanes are then left to be summed.
constexpr int kQuadFeatures = kLanes / 4;

template <class Words>
ATTNPASS_INLINE Vec repeated_run(const float* features) {
  if constexpr (kQuadFeatures == 1) return Words::broadcast(features);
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
template <int Quads, int Keys, class Words>
ATTNPASS_INLINE void quad_tiles(const float* quads, int64_t width, RowList keys, int64_t k, int64_t end, float* to, int64_t stride,
                                Words words, const Lookahead& ahead, Lookahead::Cursor& cursor) {
  constexpr int kHeld = Quads == 3 && kRegisters == 16 ? 2 : Quads;  // compilers spill sums if no register is left over
  for (; k + Keys - kQuadFeatures < end; k = opaque(k + Keys)) {
    Vec sums[Quads][Keys];
    clear(sums);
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
        for (int q = 0; q < kHeld; ++q) rows[q] = in_register(load(quad[q] + 4 * run));
        ATTNPASS_UNROLL
        for (int j = 0; j < Keys; ++j) {
          const Vec features = in_register(repeated_run<Words>(key[j] + d + run));
          ATTNPASS_UNROLL
          for (int q = 0; q < Quads; ++q) {
            sums[q][j] = q < kHeld ? Words::plus_times_in_place(sums[q][j], rows[q], features)
                                   : Words::plus_times_in_place(sums[q][j], features, quad[q] + 4 * run);
          }
        }
      }
      ATTNPASS_UNROLL
      for (int q = 0; q < Quads; ++q) quad[q] += 4 * kLanes;
    } while ((d += kLanes) < width);
    constexpr auto kByKey = [](int lane) {
      return lane % 4 * kQuadFeatures / 4 * 4 + lane / 4 * (4 / kQuadFeatures) + lane % (4 / kQuadFeatures);
    };
    float* scores = to + 4 * k;
    ATTNPASS_UNROLL
    for (int q = 0; q < Quads; ++q, scores = opaque(scores + stride)) {
      ATTNPASS_UNROLL
      for (int j = 0; j < Keys; j += kQuadFeatures) {
        const Vec totals = words.finish(sum_each<kQuadFeatures>(sums[q] + j));
        store(scores + 4 * j, mapped<kByKey>(totals, totals));
      }
    }
  }
  if constexpr (Keys > kQuadFeatures) quad_tiles<Quads, Keys / 2>(quads, width, keys, k, end, to, stride, words, ahead, cursor);
}

template <int Quads, class Words>
__attribute__((noinline)) void quad_rows(const float* quads, int64_t width, RowList keys, const GroupScores& to, int first,
                                         Words words, Lookahead& ahead) {
  constexpr int kKeys = Quads == 1 || (Quads == 2 && kRegisters == 32) ? 8 : 4;  // at least eight sums, to hide their latency
  int end = 0;
  ATTNPASS_UNROLL
  for (int q = 0; q < Quads; ++q) end = std::max(end, to.ends[first + q]);
  Lookahead::Cursor cursor = ahead.cursor;
  quad_tiles<Quads, kKeys>(quads + 4 * first * width, width, keys, 0, end, to.of(first), to.stride, words, ahead, cursor);
  ahead.cursor = cursor;
}

template <class Words>
void dots_by_quad(const float* quads, int64_t width, RowList keys, const GroupScores& to, Words words, Lookahead& ahead) {
  int first = 0;
  auto take = [&]<int Quads>() { quad_rows<Quads>(quads, width, keys, to, first, words, ahead), first += Quads; };
  if constexpr (kRegisters == 32) {
    while (to.groups - first == 4 || to.groups - first > 5) take.template operator()<4>();
  }
  while (to.groups - first == 2 || to.groups - first > 3) take.template operator()<2>();
  if (to.groups - first == 3) take.template operator()<3>();
  if (to.groups - first == 1) take.template operator()<1>();
}

}  // namespace attnpass
