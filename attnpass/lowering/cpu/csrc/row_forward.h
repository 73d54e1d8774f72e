// The forward pass for a few queries or a few keys.
#pragma once

#include "rows.h"

namespace attnpass {

class RowForward : RowScores {
 public:
  RowForward(const Problem& p, Upcoming& ahead)
      : RowScores(p, ahead, !is_stream(p) && !p.has_few_keys()), totals(p.value_size, rounds_weights(p)) {}

  // Leaves each row's state, and its weighted sum of V. A single step of all the keys divides that, and writes it.
  void attend(Mode mode, const Rows& rows, const Rows& next, KeyShare share, RowStates& states) {
    with_group_size(rows.count(), [&]<int G>() { attend<G>(mode, rows, next, share, states); });
  }

  RowTotals totals;
  bool hid_keys = false;  // some row gave a weight of zero to a key that it does not see

 private:
  // Only where the sums are rough anyway. Dropout's gain would spoil the rounding.
  static bool rounds_weights(const Problem& p) {
    return Pairs::suit_groups() && p.has_pairs() && p.has_rough_sums && p.out.dtype == Dtype::kBFloat16 && !p.dropout && p.keys > 8;
  }

  template <int G>
  void attend(Mode mode, const Rows& rows, const Rows& next, KeyShare share, RowStates& states) {
    start<G>(rows, next, {});
    totals.clear(), hid_keys = false;
    const bool has_sinks = p_.sinks && share.index == 0;
    if (has_sinks) states.start(p_, rows);
    for (int group = 0; group < groups_; ++group) {
      max_[group] = has_sinks ? by_row<G>(states.max + group * G) : splat(-kInf);
      sum_[group] = has_sinks ? (lane_numbers() < G ? load(states.sum + group * G) : Vec{}) : Vec{};
    }
    for (KeyWalk& keys = walk(mode, share); keys.next();) {
      raw_scores<G>(keys, mode, 0);
      mask_scores<G>(keys, mode);
      hid_keys |= hides_;
      const bool is_whole = totals.is_empty() && is_last_step_ && share.count == 1 && totals.can_skip_totals();
      const bool has_few_terms = keys.count <= kFewTerms, in_pairs = !has_few_terms && totals.takes_pairs(rows.count());
      weigh<G>(has_sinks || !totals.is_empty(), is_whole, in_pairs);
      for (int group = 0; p_.dropout && group < groups_; ++group) {
        const auto factor = dropout_in<G>(keys, group);
        float* const scores = scores_.of(group);
        for (int i = 0; i < scores_.length<G>(group); i += kLanes) store(scores + i, load(scores + i) * factor(i));
      }
      const RowList values = value_rows_.take(rows.b, kv_head_, keys, {has_few_terms, in_pairs ? 0 : groups_});
      is_whole ? totals.write_at_once(scores_, in_pairs ? carry_ : nullptr, rows, values, p_.out, ahead_)
               : totals.add(scores_, carry_, rows, values, ahead_);
    }
    for (int group = 0; group < groups_; ++group) {
      store(states.max + group * G, max_[group]), store(states.sum + group * G, folded<G>(sum_[group], std::plus{}));
    }
  }

  // Turns the scores into weights. If `continues`, carry_ gets the factors by which earlier sums shrink.
  // Each loop takes all groups, so that the processor can overlap their long chains.
  template <int G>
  __attribute__((noinline)) void weigh(bool continues, bool divides, bool in_pairs) {
    const GroupScores all = scores_;
    for (int group = 0; group < all.groups; ++group) {
      const float* const scores = all.of(group);
      Vec best = max_[group];
      each_vector(all.length<G>(group), [&](int64_t i) { best = larger(load(scores + i), best); });
      best = folded<G>(best, [](Vec a, Vec b) { return larger(a, b); });
      store(carry_ + group * kLanes, max_[group] - finite_shift(best)), max_[group] = best;
    }
    if (continues) exponentiate(carry_, all.groups * kLanes, std::identity{}, ahead_);
    for (int group = 0; group < all.groups; ++group) {
      auto exponent = [shift = finite_shift(max_[group])](Vec x) { return x - shift; };
      const Vec sum = exponentiate(all.of(group), all.length<G>(group), exponent, ahead_);
      sum_[group] = continues ? sum_[group] * load(carry_ + group * kLanes) + sum : sum;
    }
    for (int group = 0; divides && group < all.groups; ++group) {
      float* const weights = all.of(group);
      const Vec factor = inverse_of_sum(folded<G>(sum_[group], std::plus{}));
      // Equal weights are exact until they are divided, and would then all be rounded the same way.
      if (in_pairs) store(carry_ + group * kLanes, factor);
      if (!in_pairs) each_vector(all.length<G>(group), [&](int64_t i) { store(weights + i, load(weights + i) * factor); });
    }
  }

  alignas(64) float carry_[kMostGroups * kLanes];
  Vec max_[kMostGroups], sum_[kMostGroups];  // each lane has a part of its row's sum
};

}  // namespace attnpass
