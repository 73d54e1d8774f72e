// The backward pass for a few queries or a few keys.
#pragma once

#include "gradients.h"
#include "rows.h"

namespace attnpass {

class RowBackward : RowScores {
 public:
  RowBackward(const Problem& p, BackwardState& state)
      : RowScores(p, state.ahead, true),
        grad_(state.grad), facts_(state.facts), key_sums_(state.key_sums), value_sums_(state.value_sums),
        grad_out_rows_(grad_.out, p.value_size, kMostRows), grad_outs_(grad_.out, p.value, p.value_size),
        grad_queries_(p.key_size), grad_buffer_(kScoreFloats), slopes_(p.softcap ? kScoreFloats : 0) {}

  void run(const Rows& rows, const Rows& next, const Owned& owned) {
    with_group_size(rows.count(), [&]<int G>() { run<G>(rows, next, owned); });
  }

 private:
  template <int G>
  void run(const Rows& rows, const Rows& next, const Owned& owned) {
    const Reading per_key{true, int(p_.keys / 4)};
    const RowList queries = start<G>(rows, next, per_key), grad_outs = grad_out_rows_.take(rows, per_key);
    grad_outs_.lay<G>(grad_outs, groups_, 1.f, in_quads_);
    const Mode mode = facts_.read(rows);
    if (owned.keys.count > 1) facts_.add_output_products(rows);
    grad_queries_.clear();
    for (KeyWalk& walk = this->walk(mode, owned.keys); walk.next();) {
      const RowList keys = raw_scores<G>(walk, mode, groups_);
      // If one step has all the keys, its weights give the product with the output, which then is not read.
      const bool starts = grad_queries_.is_empty() && owned.keys.count == 1, is_whole = starts && is_last_step_;
      if (starts && !is_whole) facts_.add_output_products(rows);
      for (int i = 0; p_.softcap && i < scores_.size(); i += kLanes) store(slopes_ + i, slope_of_cap(p_, load(buffer_ + i)));
      mask_scores<G>(walk, mode);
      const GroupScores grads{grad_buffer_, groups_, scores_.stride, scores_.ends};
      grad_outs_.dots<G>(value_rows_.take(rows.b, kv_head_, walk, {}), grads, ahead_);
      through_softmax<G>(walk, mode, is_whole);
      if (is_whole && grad_queries_.can_skip_totals()) {
        grad_queries_.write_at_once(grads, nullptr, rows, keys, owned.grad_query, ahead_);
      } else {
        grad_queries_.add(grads, nullptr, rows, keys, ahead_);
      }
      value_sums_.add(scores_, rows.count(), grad_outs, walk, ahead_);
      key_sums_.add(grads, rows.count(), queries, walk, ahead_);
    }
    grad_queries_.write(rows, owned.grad_query);
    facts_.write_dots(rows, owned);
  }

  // Turns the scores into weights, and the gradients of the weights into those of the products.
  template <int G>
  void through_softmax(const KeyWalk& walk, Mode mode, bool is_whole) {
    const int stride = scores_.stride, real = walk.count * G;
    const bool as_written = mode == Mode::kAsWritten, hides = hides_, drops = p_.dropout;
    const float scale = p_.scale;
    if (is_whole && p_.sinks) sinks_.start(p_, rows_);
    Vec totals[kMostGroups];
    for (int group = 0; group < groups_; ++group) {
      const Vec max = by_row<G>(facts_.max + group * G), log_sum = by_row<G>(facts_.log_sum + group * G);
      auto exponent = [&](Vec x) { return x - max - log_sum; };
      totals[group] = folded<G>(exponentiate(scores_.of(group), scores_.length<G>(group), exponent, ahead_), std::plus{});
      if (is_whole && p_.sinks) totals[group] += exp_nonpositive(exponent(by_row<G>(sinks_.max + group * G)));
    }
    for (int group = 0; group < groups_; ++group) {
      float *const weights = scores_.of(group), *const grads = grad_buffer_ + group * stride;
      const auto shown = shown_in<G>(walk, group);
      auto if_shown = [&](int i, Vec x, bool hidden_counts) { return !hides || (as_written && hidden_counts) ? x : shown(i) ? x : Vec{}; };
      const int length = scores_.length<G>(group);
      for (int i = length; i < stride; i = opaque(i + kLanes)) store(weights + i, Vec{}), store(grads + i, Vec{});
      Vec dot{}, kept[kStep * G / kLanes];
      if (drops) {
        const auto factor = dropout_in<G>(walk, group);
        for (int i = 0; i < length; i += kLanes) store(grads + i, load(grads + i) * (kept[i / kLanes] = factor(i)));
      }
      for (int i = 0; is_whole && i < length; i += kLanes) {
        dot += (Flags)lane_numbers() < real - i ? if_shown(i, load(weights + i) * load(grads + i), true) : Vec{};
      }
      // Weights that come from a merged log-sum-exp need not sum to one.
      if (is_whole) dot = folded<G>(dot, std::plus{}) * inverse_of_sum(totals[group]);
      dot += by_row<G>(facts_.dot + group * G);
      if (is_whole) std::memcpy(facts_.dot + group * G, &dot, 4 * G);
      for (int i = 0; i < length; i += kLanes) {
        const Vec grad = load(weights + i) * (load(grads + i) - dot);
        if (grad_.bias) add_to_bias<G>(walk, group, i / G, if_shown(i, grad, p_.hidden_adds_bias));
        if (drops) store(weights + i, load(weights + i) * kept[i / kLanes]);
        store(grads + i, if_shown(i, p_.softcap ? grad * load(slopes_ + group * stride + i) : grad, p_.hidden_adds_score) * scale);
      }
    }
  }

  template <int G>
  ATTNPASS_INLINE void add_to_bias(const KeyWalk& walk, int group, int first, Vec grad) const {
    for (int r = 0; r < std::min(G, rows_.count() - group * G); ++r) {
      float* to = grad_.bias.floats(rows_.offset(grad_.bias, group * G + r));
      for (int k = 0; k < std::min(kLanes / G, walk.count - first); ++k) {
        to[walk.keys[first + k] * grad_.bias.column_stride] += grad[k * G + r];
      }
    }
  }

  const Gradients& grad_;
  RowFacts& facts_;
  KeySums &key_sums_, &value_sums_;
  RowSource grad_out_rows_;
  RowOperand grad_outs_;
  RowTotals grad_queries_;
  RowStates sinks_;
  Scratch grad_buffer_, slopes_;
};

}  // namespace attnpass
