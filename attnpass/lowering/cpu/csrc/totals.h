// The output, or the gradient of Q, for some rows in groups.
#pragma once

#include "sums.h"

namespace attnpass {

class RowTotals {
 public:
  // If it `rounds`, weights of bfloat16 rows become pairs in place.
  explicit RowTotals(int64_t size, bool rounds = false)
      : size_(size), width_(round_up(size, kLanes)), rounds_(rounds), totals_(kMostRows * width_) {}

  bool takes_pairs(int rows) const { return Pairs::kUsed && rounds_ && rows > 2; }

  void clear() { state_ = kEmpty; }
  bool is_empty() const { return state_ == kEmpty; }
  bool can_skip_totals() const { return size_ == width_; }
  float* row(int i) const { return totals_ + i * width_; }

  void add(const GroupScores& weights, const float* carry, const Rows& rows, RowList from, Lookahead& ahead) {
    if (is_empty()) starts_.of(totals_, width_, round_up(rows.count(), 4));
    sum(weights, is_empty() ? nullptr : carry, rows.count(), from, starts_.list(Dtype::kFloat32), ahead), state_ = kHeld;
  }

  // For a first step that is also the last. Only pairs take `factors`, which are laid out as a carry.
  void write_at_once(const GroupScores& weights, const float* factors, const Rows& rows, RowList from, const Strided& to,
                     Lookahead& ahead) {
    const RowList results = starts_.of(to, rows, totals_);
    const int terms = weights.ends[0], size = group_size(rows.count());
    if (terms && terms <= kFewTerms && from.dtype == Dtype::kFloat32 &&
        std::count(weights.ends, weights.ends + weights.groups, terms) == weights.groups) {
      sums_of_few(terms, {weights.data, 1, weights.stride, size, 4 * size}, rows.count(), from, width_, results, false, ahead);
    } else {
      sum(weights, factors, rows.count(), from, results, ahead);
    }
    state_ = kWritten;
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
  // A last group that is not full has a tile of its own, if that spares more than the call takes.
  void sum(const GroupScores& weights, const float* carry, int rows, RowList from, RowList to, Lookahead& ahead) const {
    if constexpr (Pairs::kUsed) {
      if (takes_pairs(rows) && from.dtype == Dtype::kBFloat16) {
        round_to_pairs(weights);
        return typed_sums<c10::BFloat16>(OverPairedKeys{{weights, carry, 4}}, from, width_, to, !is_empty(), ahead);
      }
    }
    auto take = [&]<int R>(int first, int count) {
      const OverKeys<R> over{
          {weights.of(first), count, weights.stride, weights.ends + first}, carry ? carry + first * kLanes : nullptr, group_size(rows)};
      with_element_type(from.dtype, [&]<class Element>(Element) {
        typed_sums<Element>(over, from, width_, {to.starts + 4 * first, to.dtype}, !is_empty(), ahead);
      });
    };
    if (rows > 2 && (-rows & 3) * weights.ends[weights.groups - 1] * width_ < 256 * kLanes) {
      return take.template operator()<4>(0, weights.groups);
    }
    if (rows >= 4) take.template operator()<4>(0, rows / 4);
    if (rows % 4 == 3) take.template operator()<3>(rows / 4, 1);
    if (rows % 4 == 2) take.template operator()<2>(rows / 4, 1);
    if (rows % 4 == 1) take.template operator()<1>(rows / 4, 1);
  }

  static void round_to_pairs(const GroupScores& weights) {
    for (int group = 0; group < weights.groups; ++group) {
      float* const x = weights.of(group);
      for (int64_t i = 0, length = weights.length<4>(group); i < length; i += 2 * kLanes) {
        Vec even = load(x + i), odd = i + kLanes < length ? load(x + i + kLanes) : Vec{};
        split<4>(even, odd), store(x + i / 2, Pairs::rounded(even, odd));
      }
    }
  }

  const int64_t size_, width_;
  const bool rounds_;
  Scratch totals_;
  RowStarts starts_;
  enum { kEmpty, kHeld, kWritten } state_ = kEmpty;
};

}  // namespace attnpass
