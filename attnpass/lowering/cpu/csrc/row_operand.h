// Some rows of Q or of the output's gradient, laid out for their dot products.
#pragma once

#include "dots.h"

namespace attnpass {

class RowOperand {
 public:
  // If both tensors hold whole vectors of bfloat16 pairs, those are multiplied as they are.
  RowOperand(const Strided& rows, const Strided& keys, int64_t size)
      : paired_(Pairs::suit_groups() && rows.dtype == Dtype::kBFloat16 && keys.dtype == Dtype::kBFloat16 && keys.column_stride == 1 &&
                size % (2 * kLanes) == 0),
        width_(round_up(size, kLanes) >> paired_), data_(kMostRows * width_),
        batch_(std::clamp<int64_t>(2048 / width_ / 8 * 8, 8, 64)), widened_(batch_ * width_) {}

  bool paired() const { return Pairs::kUsed && paired_; }

  template <int G>
  void lay(RowList rows, int groups, float factor, bool in_quads) {
    in_quads_ = in_quads, is_split_ = false, factor_ = factor;
    if (!paired()) {
      with_element_type(rows.dtype, [&]<class Element>(Element) {
        lay<G, Element>(rows, groups, [factor](const Element* row, int64_t d) { return widen(row + d) * factor; });
      });
    } else if (rows.dtype == Dtype::kBFloat16) {
      lay<G, float>(rows, groups, [](const float* row, int64_t d) { return load(row + d); });
    } else {
      lay<G, float>(rows, groups, [](const float* copy, int64_t d) {
        Vec even = load(copy + 2 * d), odd = load(copy + 2 * d + kLanes);
        return split(even, odd), Pairs::truncated(even, odd);
      });
    }
  }

  // With pairs, `keys` must be no copy.
  template <int G>
  void dots(RowList keys, GroupScores to, Lookahead& ahead) {
    if constexpr (Pairs::kUsed && G == 4) {
      if (paired_) return dots_by_quad(data_, width_, keys, to, Pairs{factor_}, ahead);
    } else if constexpr (Pairs::kUsed) {
      if (paired_) return dots_by_feature<G, float>(data_, width_, keys, to, Pairs{factor_}, ahead);
    }
    if (in_quads_ && keys.dtype != Dtype::kFloat32) return widen_for_quads(keys, to, ahead);
    if (in_quads_) return dots_by_quad(data_, width_, keys, to, Floats{}, ahead);
    with_element_type(keys.dtype, [&]<class Element>(Element) {
      if (kCanSplit<Element> && !std::exchange(is_split_, true)) split_rows<G>(to.groups);
      dots_by_feature<G, Element>(data_, width_, keys, to, Floats{}, ahead);
    });
  }

 private:
  template <int G, class Element, class Read>
  void lay(RowList rows, int groups, Read read) {
    const bool in_quads = G == 4 && (in_quads_ || paired());
    const int64_t width = width_;
    float* to = data_;
    for (int group = 0; group < groups; ++group, to += G * width) {
      const Element* from[G];
      for (int r = 0; r < G; ++r) from[r] = rows.at<Element>(group * G + r);
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec x[G];
        for (int r = 0; r < G; ++r) x[r] = read(from[r], d);
        if (in_quads) interleave<G, kQuadFeatures>(x);
        for (int r = 0; r < G; ++r) store(to + G * d + r * kLanes, x[r]);
      }
    }
  }

  // A few keys at a time, whose copies then stay in the nearest cache.
  void widen_for_quads(RowList keys, const GroupScores& to, Lookahead& ahead) {
    const int count = *std::max_element(to.ends, to.ends + to.groups);
    const RowList copies = widened_starts_.of(widened_, width_, std::min(batch_, count));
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
      dots_by_quad(data_, width_, copies, {to.data + 4 * first, to.groups, to.stride, ends}, Floats{}, ahead);
    }
  }

  // Puts the features in the order in which split keys have them.
  template <int G>
  void split_rows(int groups) {
    for (int row = 0; row < groups * G; ++row) {
      float* const first = data_ + row / G * G * width_ + row % G * kLanes;
      for (int64_t d = 0; d + 2 * kLanes <= width_; d += 2 * kLanes) {
        Vec a = load(first + G * d), b = load(first + G * (d + kLanes));
        split(a, b), store(first + G * d, a), store(first + G * (d + kLanes), b);
      }
    }
  }

  const bool paired_;
  const int64_t width_;
  Scratch data_;
  const int batch_;
  Scratch widened_;
  RowStarts widened_starts_;
  float factor_ = 1.f;
  bool in_quads_ = false, is_split_ = false;
};

}  // namespace attnpass
