// The backward pass for one key head. Weights are recomputed from each row's statistics.
#pragma once

#include <optional>
#include <span>

#include "block.h"
#include "row_backward.h"

namespace attnpass {

class BlockBackward : QueryBlock {
 public:
  BlockBackward(const Problem& p, BackwardState& state)
      : QueryBlock(p, p.has_pairs(), true, state.ahead),
        grad_(state.grad),
        facts_(state.facts),
        key_sums_(state.key_sums),
        value_sums_(state.value_sums),
        key_width_(round_up(p.key_size, kPanel)),
        value_width_(round_up(p.value_size, kPanel)),
        key_pitch_(pitch_for(key_width_)),
        value_pitch_(pitch_for(value_width_)),
        grad_outs_(kBlock * value_width_),
        grad_queries_(kBlock * key_width_),
        query_rows_(kBlock * key_pitch_),
        grad_out_rows_(kBlock * value_pitch_),
        slopes_(kStep * kPanel),
        grad_weights_(kStep * kPanel),
        weights_(kStep * kBlock),
        grad_scores_(kStep * kBlock),
        step_sums_(kStep * std::max(key_width_, value_width_)) {}

  void run(const Rows& rows, const Rows& next, const Owned& owned) {
    start(rows, next);
    read_rows(rows);
    const Mode mode = facts_.read(rows);
    facts_.add_output_products(rows), facts_.write_dots(rows, owned);
    for (KeyWalk walk = this->walk(mode, owned.keys); walk.next();) {
      const Scalars keys = keys_.of(walk), values = values_.of(walk);
      if (paired()) summed_rows(keys_, walk);
      for (int panel = 0; panel < panels_; ++panel) differentiate_panel(walk, mode, panel, keys, values);
      find_patches(walk.count);
      if (paired()) round_factors(weights_, walk.count, 1.f), round_factors(grad_scores_, walk.count, p_.scale);
      add_to_keys(walk, weights_, grad_out_rows_, p_.value_size, value_sums_);
      add_to_keys(walk, grad_scores_, query_rows_, p_.key_size, key_sums_);
    }
    float scales[kBlock];
    std::fill_n(scales, kBlock, p_.scale);
    write_rows(grad_queries_, p_.key_size, owned.grad_query, scales);
  }

 private:
  void read_rows(const Rows& rows) {
    read_operand(grad_.out, p_.value_size, 1.f, grad_outs_);
    p_.query.read_rows(rows.offset(p_.query), rows_, p_.key_size, query_rows_, key_width_, key_pitch_, paired() ? 1.f : p_.scale);
    rows.read(grad_.out, 0, p_.value_size, grad_out_rows_, value_width_, value_pitch_);
    if (paired()) {
      Pairs::round_rows(query_rows_, key_pitch_, rows_, key_pitch_, query_rows_);
      Pairs::round_rows(grad_out_rows_, value_pitch_, rows_, value_pitch_, grad_out_rows_);
    }
  }

  // Fills the panel's columns of weights_ and grad_scores_, and adds its share of the query's gradient.
  void differentiate_panel(const KeyWalk& walk, Mode mode, int panel, Scalars keys, Scalars values) {
    const Span span = spans_[panel] = span_of(walk, mode, panel);
    const Panel weights{weights_ + panel * kPanel, kBlock}, grad_scores{grad_scores_ + panel * kPanel, kBlock};
    for (int k = 0; k < walk.count; ++k) {
      if (k >= span.first && k < span.first + span.count) continue;
      std::fill_n(weights.row(k), kPanel, 0.f);
      std::fill_n(grad_scores.row(k), kPanel, 0.f);
    }
    if (!span.count) return;
    raw_scores(keys, span, panel);
    for (int i = 0; p_.softcap && i < span.count * kPanel; i += kLanes) store(slopes_ + i, slope_of_cap(p_, load(scores_ + i)));
    mask_scores(walk, mode, span, panel);
    products(values, span, panel, grad_outs_, p_.value_size, 1.f, grad_weights_);
    if (p_.dropout || p_.softcap || grad_.bias) {
      through_softmax<true>(walk, mode, span, panel, weights.from(span.first), grad_scores.from(span.first));
    } else {
      through_softmax<false>(walk, mode, span, panel, weights.from(span.first), grad_scores.from(span.first));
    }
    if (paired()) Pairs::round_rows(grad_scores.row(span.first), kBlock, span.count, kPanel, scores_);
    weighted_sums(keys, span, panel, paired() ? Panel{scores_} : grad_scores.from(span.first), p_.key_size, nullptr, grad_queries_);
  }

  template <bool Extras>
  void through_softmax(const KeyWalk& walk, Mode mode, Span span, int panel, Panel weights, Panel grad_scores) {
    DropoutLanes dropout[kPanelVecs];
    for (int v = 0; Extras && v < kPanelVecs; ++v) dropout[v] = dropout_in(panel, v);
    const bool as_written = mode == Mode::kAsWritten;
    const bool cuts_hidden = span.hides && !(as_written && p_.hidden_adds_score);
    const float *const scores = scores_, *const grad_weights = grad_weights_;
    const int first_row = panel * kPanel;
    each_chunk(span.count, [&]<int N>(int first) __attribute__((always_inline)) {
      Vec chunk[N];
      ATTNPASS_UNROLL
      for (int n = 0; n < N; ++n) {
        const int row = first_row + n % kPanelVecs * kLanes;
        chunk[n] = load(scores + first * kPanel + n * kLanes) - load(facts_.max + row) - load(facts_.log_sum + row);
      }
      exp_nonpositive(chunk);
      ATTNPASS_UNROLL
      for (int n = 0; n < N; ++n) {
        const int k = first + n / kPanelVecs, v = n % kPanelVecs, lane = v * kLanes, i = k * kPanel + lane;
        const int32_t key = walk.keys[span.first + k];
        const Vec kept = Extras && p_.dropout ? dropout[v].factor(UintVec{} + uint32_t(key)) : splat(1.f);
        Vec grad = chunk[n] * (load(grad_weights + i) * kept - load(facts_.dot + first_row + lane));
        auto if_shown = [&](Vec x) { return shown(walk.words[span.first + k], panel, v) ? x : Vec{}; };
        if (Extras && grad_.bias) add_to_bias(first_row + lane, key, as_written && p_.hidden_adds_bias ? grad : if_shown(grad));
        if (Extras && p_.softcap) grad *= load(slopes_ + i);
        store(weights.row(k) + lane, chunk[n] * kept);
        store(grad_scores.row(k) + lane, cuts_hidden ? if_shown(grad) : grad);
      }
    });
  }

  void add_to_bias(int row, int32_t key, Vec grad) const {
    float* to = grad_.bias.floats(grad_.bias.offset(b_, h_, first_row_ + row) + key * grad_.bias.column_stride);
    for (int lane = 0; lane < std::min(kLanes, rows_ - row); ++lane) to[lane * grad_.bias.row_stride] += grad[lane];
  }

  // Cuts the step where a panel's span starts or ends, so that no sum runs over panels that see none of its keys.
  void find_patches(int keys) {
    patch_count_ = 0;
    for (int first = 0, end; first < keys; first = end) {
      int low = panels_, high = 0;
      end = keys;
      for (int panel = 0; panel < panels_; ++panel) {
        const int from = spans_[panel].first, to = from + spans_[panel].count;
        if (from <= first && first < to) low = std::min(low, panel), high = panel + 1;
        if (from < to && first < to) end = std::min(end, first < from ? from : to);
      }
      // Each key of a step is seen by some row.
      patches_[patch_count_++] = {first, end - first, low * kPanel, std::min(high * kPanel, rows_) - low * kPanel};
    }
  }

  // Turns each key's row into pairs of neighbouring queries, in place.
  void round_factors(float* factors, int keys, float scale) const {
    for (float* row = factors; row < factors + keys * kBlock; row += kBlock) {
      if (rows_ % 2) row[rows_] = 0.f;
      for (int i = 0; i < rows_; i += 2 * kLanes) {
        Vec first = load(row + i) * scale, second = load(row + i + kLanes) * scale;
        split(first, second), store(row + i / 2, Pairs::rounded(first, second));
      }
    }
  }

  // to[key] += the sum over the block's rows of factors[key][row] * rows[row]
  void add_to_keys(const KeyWalk& walk, const float* factors, float* rows, int64_t size, const KeySums& to) {
    const int64_t width = round_up(size, kPanel), pitch = pitch_for(width);
    const bool in_place = width == size && walk.adjacent();
    float* const all_sums = in_place ? to.floats() + walk.keys[0] * size : step_sums_;
    for (const auto& [first_key, keys, first_row, count] : std::span(patches_, patch_count_)) {
      const int first_word = first_row >> paired(), words = (count + paired()) >> paired();
      const Scalars left{factors + first_key * kBlock + first_word, kBlock, 1};
      for (int64_t d = 0; d < width; d += kPanel) {
        const Panel right{rows + first_word * pitch + d, pitch}, sums{all_sums + first_key * width + d, width};
        if (!paired()) {
          in_place ? multiply_add(left, right, sums, keys, words, ahead_) : multiply(left, right, sums, keys, words, ahead_);
        } else if (in_place) {
          multiply_add_pairs(p_.matrix_unit, left, right, sums, keys, words, ahead_, nullptr);
        } else {
          multiply_pairs(p_.matrix_unit, left, right, sums, keys, words, ahead_, 1.f);
        }
      }
    }
    if (!in_place) to.add_rows(step_sums_, width, walk);
  }

  const Gradients& grad_;
  RowFacts& facts_;
  KeySums &key_sums_, &value_sums_;
  struct Patch {
    int first_key, keys, first_row, rows;
  } patches_[2 * kPanels];
  int patch_count_ = 0;
  Span spans_[kPanels];
  int64_t key_width_, value_width_, key_pitch_, value_pitch_;
  Scratch grad_outs_, grad_queries_, query_rows_, grad_out_rows_, slopes_, grad_weights_, weights_, grad_scores_, step_sums_;
};

class Backward {
 public:
  Backward(const Problem& p, const Gradients& grad) : p_(p), items_(p), state_(p, grad), groups_(p, state_) {}

  // All items of one key head for which `takes` holds.
  template <class Takes>
  void run(int64_t b, int64_t kv_head, const Owned& owned, Takes takes) {
    state_.key_sums.start(owned, kv_head), state_.value_sums.start(owned, kv_head);
    const int64_t count = items_.per_kv_head();
    const bool is_last_head = kv_head + 1 == p_.kv_heads;
    for (int64_t item = 0, next; item < count; item = next) {
      for (next = item + 1; next < count && !takes(next);) ++next;
      if (!takes(item)) continue;
      run(items_.rows(p_, b, kv_head, item),
          next < count ? items_.rows(p_, b, kv_head, next) : items_.rows(p_, b + is_last_head, is_last_head ? 0 : kv_head + 1, 0), owned);
    }
    state_.key_sums.finish(), state_.value_sums.finish();
  }

 private:
  void run(Rows rows, const Rows& next, const Owned& owned) {
    const int tail = p_.in_tail(rows.queries);
    if (p_.takes_groups() || tail == rows.queries) return groups_.run(rows, next, owned);
    if (tail) groups_.run(rows.last(tail), rows.last(1), owned), rows.queries -= tail;
    if (!panels_) panels_.emplace(p_, state_);
    panels_->run(rows, next, owned);
  }

  const Problem& p_;
  Items items_;
  BackwardState state_;
  RowBackward groups_;
  std::optional<BlockBackward> panels_;
};

}  // namespace attnpass
