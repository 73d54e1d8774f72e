// What forward and backward share for a few queries or a few keys: decoding, short sequences, and a block's tail.
#pragma once

#include <array>
#include <optional>

#include "row_bias.h"
#include "row_operand.h"
#include "softmax.h"
#include "totals.h"
#include "upcoming.h"

namespace attnpass {

class RowScores {
 protected:
  static constexpr int kScoreFloats = kMostRows * kStep + kLanes;

  RowScores(const Problem& p, Upcoming& ahead, bool looks_ahead)
      : p_(p), longest_step_(step_for(p)), looks_ahead_(looks_ahead), query_rows_(p.query, p.key_size, kMostRows),
        key_rows_(p.key, p.key_size, longest_step_), value_rows_(p.value, p.value_size, longest_step_),
        queries_(p.query, p.key, p.key_size), buffer_(kScoreFloats), ahead_(ahead), bias_(p) {}

  // One row of float32 on adjacent keys is a plain stream, which the processor fetches best by itself. Short keys
  // leave it too long a pause for the softmax.
  static bool is_stream(const Problem& p) {
    return p.queries == 1 && p.heads == p.kv_heads && p.keys > 2 * kStep && p.key.has_float_rows() && p.key.row_stride == p.key_size &&
           p.value.row_stride == p.value_size && p.key_size > 2 * kLanes;
  }

  // A step's rows should stay in the nearest caches while all queries pass over them.
  static int step_for(const Problem& p) {
    if (p.keys <= kBlock) return p.keys;
    if (is_stream(p)) return kStep;
    const bool stays_narrow = p.key.dtype != Dtype::kFloat32 && p.heads * p.queries <= 2 * p.kv_heads;
    return std::clamp<int64_t>((8192 << stays_narrow) / p.key_size / 32 * 32, 32, kStep);
  }

  template <int G>
  RowList start(const Rows& rows, const Rows& next, Reading reading) {
    rows_ = rows, next_ = next, kv_head_ = p_.kv_head(rows.first_head);
    groups_ = ceil_div(rows.count(), G);
    // Quads need floats, and widening the keys into a copy pays only if many groups read it.
    in_quads_ = G == 4 && (p_.key.dtype == Dtype::kFloat32 || (groups_ > 1 && 64 * groups_ > p_.key_size));
    const RowList queries = query_rows_.take(rows, reading);
    queries_.lay<G>(queries, groups_, p_.scale, in_quads_);
    has_bias_ = false;
    for (int h = 0; p_.bias && h < rows.heads; ++h) has_bias_ |= p_.summary(rows.b, rows.first_head + h, rows.block()).strong_reach != 0.f;
    for (int h = 0; p_.dropout && h < rows.heads; ++h) {
      const Dropout dropout(p_, rows.b, rows.first_head + h);
      for (int i = 0; i < rows.queries; ++i) row_seeds_[h * rows.queries + i] = dropout.row_seed + rows.first_query + i;
      std::fill_n(key_seeds_ + h * rows.queries, rows.queries, dropout.key_seed);
    }
    return queries;
  }

  KeyWalk& walk(Mode mode, KeyShare share) {
    const bool repeats = std::exchange(walked_heads_, rows_.heads) == rows_.heads &&
                         walk_->repeat(mode, rows_.b, rows_.first_head, rows_.block(), rows_.bits());
    if (repeats) return *walk_;
    extent_ = extent_of(rows_), step_ = step_within(extent_, share);
    return walk_.emplace(p_, mode, rows_.b, rows_.first_head, rows_.block(), rows_.bits(), recent_tiles_, share, step_);
  }

  // Leaves the scaled and capped products in scores_, and returns the step's keys, of which `strips` more will be read.
  template <int G>
  RowList raw_scores(KeyWalk& walk, Mode mode, int strips) {
    if (!walk.is_repeated) lay_out<G>(walk, mode);
    // Rows that only fill a group up take part in half of the products.
    const int filling = groups_ * G - rows_.count();
    if (looks_ahead_) look_ahead(walk.upcoming(), G * std::accumulate(ends_, ends_ + groups_, 0) - filling * ends_[groups_ - 1] / 2);
    // Only quads sum a copy in the same order as the keys themselves, and backward must get forward's very scores.
    const RowList keys = key_rows_.take(rows_.b, kv_head_, walk, {false, in_quads_ && !queries_.paired() ? strips : 0});
    queries_.dots<G>(keys, scores_, ahead_);
    for (int i = 0; p_.softcap && i < scores_.size(); i += kLanes) store(buffer_ + i, capped(p_, load(buffer_ + i)));
    return queries_.paired() && strips > 1 ? key_rows_.take(rows_.b, kv_head_, walk, {false, strips}) : keys;
  }

  // Which of a vector's scores the mask shows.
  template <int G>
  ATTNPASS_INLINE auto shown_in(const KeyWalk& walk, int group) const {
    return [low = by_row<G, UintVec>(low_bits_ + group * G), high = by_row<G, UintVec>(high_bits_ + group * G),
            words = +walk.words](int i) {
      const UintVec a = load<UintVec>(words + i / G), b = G == 1 ? load<UintVec>(words + i + kLanes / 2) : a;
      return ((mapped<[](int lane) { return lane / G * 2; }>(a, b) & low) |
              (mapped<[](int lane) { return lane / G * 2 + 1; }>(a, b) & high)) != 0;
    };
  }

  // Also fills the lanes past the last key with -inf.
  template <int G>
  void mask_scores(const KeyWalk& walk, Mode mode) {
    const bool as_written = mode == Mode::kAsWritten;
    if (has_bias_ || (p_.bias && as_written)) {
      const RowList rows = bias_.take(rows_, walk);
      with_element_type(rows.dtype, [&]<class Element>(Element) {
        change_scores<G>(walk, mode, [&](int row) { return [from = rows.at<Element>(row)](int k) { return widen(from + k); }; });
      });
    } else if (as_written) {
      change_scores<G>(walk, mode, [](int) { return [](int) { return Vec{}; }; });
    } else if (hides_) {
      for (int group = 0; group < groups_; ++group) {
        float* const scores = scores_.of(group);
        const auto shown = shown_in<G>(walk, group);
        for (int i = seen_by_all_[group] * G & -kLanes, length = scores_.length<G>(group); i < length; i += kLanes) {
          store(scores + i, shown(i) ? load(scores + i) : splat(-kInf));
        }
      }
    }
    const int rest = walk.count * G % kLanes, stride = scores_.stride;
    if (!rest || (hides_ && !as_written)) return;
    for (float *last = buffer_ + stride - kLanes, *const end = buffer_ + scores_.size(); last < end; last += stride) {
      store(last, (Flags)lane_numbers() < rest ? load(last) : splat(-kInf));
    }
  }

  // The factor that dropout gives each of a vector's weights.
  template <int G>
  ATTNPASS_INLINE auto dropout_in(const KeyWalk& walk, int group) const {
    return [lanes = DropoutLanes(p_, by_row<G, UintVec>(row_seeds_ + group * G), by_row<G, UintVec>(key_seeds_ + group * G)),
            keys = +walk.keys](int i) { return lanes.factor(by_key<G>(keys + i / G)); };
  }

  const Problem& p_;
  const int longest_step_;
  const bool looks_ahead_;
  RowSource query_rows_, key_rows_, value_rows_;
  RowOperand queries_;
  Scratch buffer_;
  Upcoming& ahead_;
  Rows rows_{}, next_{};
  int64_t kv_head_ = 0;
  int groups_ = 0;
  GroupScores scores_{};
  bool in_quads_ = false, hides_ = false, is_last_step_ = false;

 private:
  template <int G>
  void lay_out(KeyWalk& walk, Mode mode) {
    hides_ = mode == Mode::kAsWritten || (!walk.all_full && rows_.queries > 1);
    if (hides_) find_bits<G>();
    if (hides_ && mode == Mode::kVisible) {
      find_ends(walk);
    } else {
      std::fill_n(ends_, kMostGroups, walk.count);
    }
    scores_ = {buffer_, groups_, int(round_up(walk.count * G, kLanes)), ends_};
    is_last_step_ = walk.upcoming() == p_.keys;
  }

  template <int G>
  void find_bits() {
    const std::array<int64_t, 3> form{rows_.first_query % kBlock, rows_.heads, rows_.queries};
    if (std::exchange(bits_form_, form) == form) return;
    std::fill_n(group_bits_, groups_, 0);
    rows_.each([&](int row, int64_t, int64_t query) {
      const Word bit = Word{1} << query % kBlock;
      low_bits_[row] = bit, high_bits_[row] = bit >> 32, group_bits_[row / G] |= bit;
    });
    for (int row = rows_.count(); row < groups_ * G; ++row) low_bits_[row] = high_bits_[row] = 0;
  }

  // Each search goes on from where that of the group before stopped, if it may. Under a causal mask it always may.
  void find_ends(const KeyWalk& walk) {
    Word past_end = 0, before_start = ~Word{0};
    for (int group = groups_ - 1, end = walk.count; group >= 0; --group) {
      if (past_end & group_bits_[group]) past_end = 0, end = walk.count;
      while (end && !(walk.words[end - 1] & group_bits_[group])) past_end |= walk.words[--end];
      ends_[group] = end;
    }
    for (int group = 0, start = 0; group < groups_; ++group) {
      if (~before_start & group_bits_[group]) before_start = ~Word{0}, start = 0;
      while (!(~walk.words[start] & group_bits_[group])) before_start &= walk.words[start++];
      seen_by_all_[group] = start;
    }
  }

  Extent extent_of(const Rows& rows) { return extents_.of(rows.b, rows.first_head, rows.block()); }

  // Steps are about equal, because a short last one would have no time to fetch the next head's first.
  int step_within(Extent extent, KeyShare share) const {
    if (p_.keys <= kBlock || extent.size() <= 0) return longest_step_;
    int step = round_up(ceil_div(extent.size(), ceil_div(extent.size(), longest_step_)), 16);
    while (share.count > 1 && KeyShare::kRun % step) step -= 16;
    return step;
  }

  void look_ahead(int64_t upcoming, int64_t scores) {
    const Rows& rows = is_last_step_ ? next_ : rows_;
    ahead_.clear();
    if (rows.b == p_.batches) return ahead_.spread_over(scores);  // the last item has no next
    const Extent extent = is_last_step_ ? extent_of(rows) : extent_;
    const int64_t first = std::max(is_last_step_ ? 0 : upcoming, extent.first);
    const int64_t kv_head = is_last_step_ ? p_.kv_head(rows.first_head) : kv_head_;
    const int64_t count = std::min<int64_t>(is_last_step_ ? step_within(extent, {}) : step_, extent.end - first);
    if (is_last_step_) ahead_.add_queries(rows);
    if (!is_last_step_ || rows.b != rows_.b || kv_head != kv_head_) ahead_.add_keys(rows.b, kv_head, first, count);
    if (has_bias_) ahead_.add_bias(rows, first, count);
    ahead_.spread_over(scores);
  }

  // `reader(row)(k)` gives a vector of that row's bias.
  template <int G, class Reader>
  void change_scores(const KeyWalk& walk, Mode mode, Reader reader) {
    const bool hides = hides_;
    for (int group = 0; group < groups_; ++group) {
      const int length = scores_.length<G>(group);
      float* const scores = scores_.of(group);
      const auto shown = shown_in<G>(walk, group);
      const std::array rows{reader(group * G), reader(group * G + 1), reader(group * G + 2), reader(group * G + 3)};
      auto each = [&](auto change) __attribute__((always_inline)) {
        for (int k = 0; k * G < length; k += kLanes) {
          Vec bias[G];
          ATTNPASS_UNROLL
          for (int r = 0; r < G; ++r) bias[r] = rows[r](k);
          interleave(bias);
          ATTNPASS_UNROLL
          for (int v = 0; v < G; ++v) {
            const int i = k * G + v * kLanes;
            if (i < length) store(scores + i, change(load(scores + i), bias[v], i));
          }
        }
      };
      if (!hides) {
        each([&](Vec score, Vec bias, int) { return masked(p_, Mode::kVisible, score, bias, ~Flags{}); });
      } else {
        each([&](Vec score, Vec bias, int i) { return masked(p_, mode, score, bias, shown(i)); });
      }
    }
  }

  RowBias bias_;
  RecentTiles recent_tiles_;
  std::optional<KeyWalk> walk_;
  KeyExtents extents_{p_};
  Extent extent_{};
  int walked_heads_ = 0, step_ = 0;
  bool has_bias_ = false;
  std::array<int64_t, 3> bits_form_{};
  int ends_[kMostGroups];
  int seen_by_all_[kMostGroups];  // all rows of a group see so many of the first keys
  Word group_bits_[kMostGroups];
  uint32_t low_bits_[kMostRows + kLanes] = {}, high_bits_[kMostRows + kLanes] = {};
  uint32_t row_seeds_[kMostRows + kLanes] = {}, key_seeds_[kMostRows + kLanes] = {};
};

}  // namespace attnpass
