// The forward pass for one task: a block of queries, or a few queries of some heads.
#pragma once

#include <optional>

#include "block.h"
#include "hidden.h"
#include "row_forward.h"
#include "shares.h"

namespace attnpass {

class BlockForward : QueryBlock {
 public:
  BlockForward(const Problem& p, Upcoming& ahead) : QueryBlock(p, p.has_pairs(), false, ahead), totals_(kBlock * p.value_size) {}

  void attend(Mode mode, const Rows& rows, const Rows& next, RowStates& states) {
    const int64_t size = p_.value_size;
    start(rows, next);
    states.start(p_, rows);
    const int64_t head = b_ * p_.kv_heads + p_.kv_head(h_);
    const bool is_new_head = std::exchange(head_, head) != head;
    for (KeyWalk walk = this->walk(mode); walk.next();) {
      if (is_new_head) ahead_.after_new_step(rows, next, walk);
      const Scalars keys = keys_.of(walk), values = summed_rows(values_, walk);
      for (int panel = 0; panel < panels_; ++panel) {
        const Span span = span_of(walk, mode, panel);
        if (!span.count) continue;
        raw_scores(keys, span, panel);
        mask_scores(walk, mode, span, panel);
        float carry[kPanel];
        const bool is_rough = paired() && p_.has_rough_sums;
        const auto weigh = is_rough ? softmax_step<true> : softmax_step<false>;
        weigh(scores_, span.count, states.max + panel * kPanel, states.sum + panel * kPanel, carry);
        if (p_.dropout) drop_weights(walk, span, panel);
        if (paired() && !is_rough) Pairs::round_rows(scores_, kPanel, span.count, kPanel, scores_);
        weighted_sums(values, span, panel, {scores_}, size, carry, totals_);
      }
    }
  }

  // Dropout's gain comes last, because it would spoil the rounding of pairs.
  void write(const float* factors) {
    float gained[kBlock];
    std::transform(factors, factors + kBlock, gained, [gain = p_.dropout_gain()](float x) { return x * gain; });
    write_rows(totals_, p_.value_size, p_.out, gained);
  }

 private:
  // With pairs, dropout always has rough sums, so the weights are pairs by now.
  void drop_weights(const KeyWalk& walk, Span span, int panel) {
    for (int v = 0; v * kLanes < rows_in(panel); ++v) {
      const DropoutLanes dropout = dropout_in(panel, v);
      auto keeps = [&](int k) { return dropout.keeps(UintVec{} + uint32_t(walk.keys[span.first + k])); };
      float* weights = scores_ + v * kLanes;
      for (int k = 0; !paired() && k < span.count; ++k, weights += kPanel) store(weights, load(weights) * (keeps(k) ? splat(1.f) : Vec{}));
      for (int k = 0; paired() && k < span.count; k += 2, weights += kPanel) {
        store(weights, load<Flags>(weights) & ((keeps(k) & 0xffff) | keeps(k + 1) << 16));
      }
    }
  }

  Scratch totals_;
  int64_t head_ = -1;
};

class Forward {
 public:
  explicit Forward(const Problem& p)
      : p_(p),
        takes_groups_(p.takes_groups()),
        item_heads_(Items(p).heads),
        hidden_(p),
        ahead_(p, 1.f, {{p.out, p.value_size}}, {}),
        groups_(p, ahead_),
        spare_(p.value_size) {}

  // `next` is the task that is likely to follow.
  void run(Rows rows, const Rows& next) {
    if (p_.has_few_keys()) return run_span(rows, next);
    const int tail = p_.in_tail(rows.queries);
    if (takes_groups_ || tail == rows.queries) return run_groups(rows, next);
    if (tail) run_groups(rows.last(tail), rows.last(1)), rows.queries -= tail;
    if (!panels_) panels_.emplace(p_, ahead_);
    panels_->attend(Mode::kVisible, rows, next, states_);
    settle(rows, [&] { panels_->attend(Mode::kAsWritten, rows, next, states_); }, [&](const float* factors) {
      return panels_->write(factors), p_.plan && any_is_bad(rows, kPanel);
    });
  }

  static int64_t floats_per_row(const Problem& p) { return 2 + p.value_size; }

  // Leaves each row's state and total in `to`, for `join`.
  void run_share(const Rows& rows, KeyShare share, float* to) {
    groups_.attend(Mode::kVisible, rows, rows, share, states_);
    groups_.totals.close(rows.count());
    for (int row = 0; row < rows.count(); ++row, to += floats_per_row(p_)) {
      to[0] = states_.max[row], to[1] = states_.sum[row];
      std::copy_n(groups_.totals.row(row), p_.value_size, to + 2);
    }
  }

  // In a fixed order, so the result does not depend on which thread finished last.
  void join(const Rows& rows, const float* shares, int64_t count, int64_t stride) {
    groups_.totals.clear(), groups_.totals.close(rows.count()), groups_.hid_keys = bool(p_.plan);
    for (int row = 0; row < rows.count(); ++row, shares += floats_per_row(p_)) {
      float &max = states_.max[row] = -kInf, &sum = states_.sum[row] = 0.f, *const total = groups_.totals.row(row);
      for (int64_t share = 0; share < count; ++share) max = std::max(max, shares[share * stride]);
      for (const float* part = shares; part < shares + count * stride; part += stride) {
        const float factor = part[0] == max ? 1.f : exp_nonpositive(splat(part[0] - max))[0];
        sum += factor * part[1];
        for (int64_t d = 0; d < p_.value_size; ++d) total[d] += factor * part[2 + d];
      }
    }
    settle_groups(rows, rows);
  }

 private:
  void run_span(const Rows& span, const Rows& next) {
    ahead_.after_span(span, next);
    for (int h = 0; h < span.heads; h += item_heads_) {
      run_groups({span.b, span.first_head + h, span.first_query, std::min(item_heads_, span.heads - h), span.queries}, next);
    }
  }

  void run_groups(const Rows& rows, const Rows& next) {
    groups_.attend(Mode::kVisible, rows, next, {}, states_);
    settle_groups(rows, next);
  }

  void settle_groups(const Rows& rows, const Rows& next) {
    settle(rows, [&] { groups_.attend(Mode::kAsWritten, rows, next, {}, states_); }, [&](const float* factors) {
      return groups_.totals.write(rows, p_.out, factors), groups_.hid_keys && any_is_bad(rows, 4);
    });
  }

  // A bad row of V reaches all rows that are summed together, so one of them tells.
  bool any_is_bad(const Rows& rows, int together) const {
    for (int row = 0; row < rows.count(); row += together) {
      if (!is_finite(written(rows, row), p_.value_size)) return true;
    }
    return false;
  }

  const float* written(const Rows& rows, int row) const { return p_.out.row(rows.offset(p_.out, row), p_.value_size, spare_); }

  // Writes the rows' results, once the visible keys have been visited. `write` returns whether they may hold a NaN.
  template <class AsWritten, class Write>
  void settle(const Rows& rows, AsWritten attend_as_written, Write write) {
    const int count = rows.count();
    Word uniform = 0;
    hidden_.start(rows.b, rows.first_head, rows.block());
    for (int row = 0; hidden_.may_count() && row < count; ++row) {
      const Verdict verdict = hidden_.judge(rows.head(row), rows.query(row), states_.max[row]);
      if (verdict == Verdict::kSettled) continue;
      uniform |= Word{1} << row;
      if (verdict == Verdict::kUniform && states_.sum[row] == 0.f) continue;
      attend_as_written(), uniform = 0;
      break;
    }
    for (Word left = uniform; left; left &= left - 1) {
      states_.max[std::countr_zero(left)] = hidden_.uniform_score(), states_.sum[std::countr_zero(left)] = p_.keys;
    }
    float *const row_max = p_.row_max.floats(rows.offset(p_.row_max)), log_sums[kBlock];
    Flags any_empty{};
    for (int row = 0; row < count; row += kLanes) {
      const Vec sums = (Flags)lane_numbers() < count - row ? load(states_.sum + row) : splat(1.f);
      store(factors_ + row, inverse_of_sum(sums)), store(log_sums + row, log_of_sum(sums)), any_empty |= sums == 0.f;
    }
    const bool may_hold_nan = write(factors_) && p_.plan && count > 1;
    std::copy_n(states_.max, count, row_max);
    std::copy_n(log_sums, count, p_.row_log_sum.floats(rows.offset(p_.row_max)));
    if (!uniform && !may_hold_nan && !any(any_empty)) return;
    Word suspect = 0;
    for (int row = 0; row < count; ++row) {
      if (uniform >> row & 1) {
        p_.out.write(rows.offset(p_.out, row), p_.value_size, hidden_.mean_value());
      } else if (states_.sum[row] == 0.f) {
        p_.out.fill(rows.offset(p_.out, row), p_.value_size, p_.empty_is_nan ? kNaN : 0.f);
      } else if (may_hold_nan && !is_finite(written(rows, row), p_.value_size)) {
        suspect |= Word{1} << row;  // it may have come from a row of V that only a neighbour sees, through a weight of zero
      }
    }
    for (; suspect; suspect &= suspect - 1) run_groups(rows.only(std::countr_zero(suspect)), rows);
  }

  const Problem& p_;
  const bool takes_groups_;
  const int item_heads_;
  HiddenKeys hidden_;
  Upcoming ahead_;
  RowForward groups_;
  std::optional<BlockForward> panels_;
  RowStates states_;
  float factors_[kBlock] = {};
  Scratch spare_;
};

}  // namespace attnpass
