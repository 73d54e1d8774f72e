// The backward pass for one block of queries. Weights are recomputed from each row's statistics.
#pragma once

#include "block.h"
#include "row_backward.h"

namespace attnpass {

class Backward : QueryBlock {
 public:
  Backward(const Problem& p, const Gradients& grad)
      : QueryBlock(p, p.takes_pairs() && grad.out.has_pairs(p.value_size)), grad_(grad), items_(p),
        key_sums_(p, grad.key, p.key_size), value_sums_(p, grad.value, p.value_size), few_(p, grad), hidden_(p),
        key_width_(round_up(p.key_size, kPanel)),
        value_width_(round_up(p.value_size, kPanel)), grad_outs_(kBlock * value_width_),
        grad_queries_(kBlock * key_width_), query_rows_(kBlock * key_width_), grad_out_rows_(kBlock * value_width_),
        slopes_(kStep * kPanel), grad_weights_((kStep + kLanes) * kPanel), weights_(kStep * kBlock), grad_scores_(kStep * kBlock),
        step_sums_(kStep * std::max(key_width_, value_width_)), outs_(kBlock * p.value_size) {
    if (in_rows_) std::fill_n(+grad_weights_, (p.keys + kLanes) * kPanel, 0.f);
  }

  // All items of one key head for which `takes` holds.
  template <class Takes>
  void run(int64_t b, int64_t kv_head, const Owned& owned, Takes takes) {
    key_sums_.start(owned, kv_head), value_sums_.start(owned, kv_head);
    for (int64_t item = 0; item < items_.per_kv_head(); ++item) {
      if (!takes(item)) continue;
      const Rows rows = items_.rows(p_, b, kv_head, item);
      p_.are_few(rows.queries) ? few_.run(rows, owned, key_sums_, value_sums_) : run_block(rows, owned);
    }
    key_sums_.finish(), value_sums_.finish();
  }

 private:
  void run_block(const Rows& rows, const Owned& owned) {
    const int64_t b = rows.b, h = rows.first_head, block = rows.first_query / kBlock;
    const int tail = p_.in_tail(rows.queries);
    if (tail) few_.run({b, h, rows.first_query + rows.queries - tail, 1, tail}, owned, key_sums_, value_sums_);
    start(b, h, block, rows.queries - tail);
    const Mode mode = read_rows(owned);
    clear_sums(grad_queries_, p_.key_size);
    for (KeyWalk walk = this->walk(mode, owned.keys); walk.next();) {
      const Step keys = step_of(walk, keys_, key_rows_), values = step_of(walk, values_, value_rows_);
      join_keys(keys, walk.count, p_.key_size);
      for (int panel = 0; panel < panels_; ++panel) differentiate_panel(walk, mode, panel, keys, values);
      if (paired()) round_factors(weights_, walk.count, 1.f), round_factors(grad_scores_, walk.count, p_.scale);
      add_to_keys(walk, weights_, grad_out_rows_, p_.value_size, value_sums_.floats());
      add_to_keys(walk, grad_scores_, query_rows_, p_.key_size, key_sums_.floats());
    }
    float scales[kBlock];
    std::fill_n(scales, kBlock, p_.scale);
    write_rows(grad_queries_, p_.key_size, owned.grad_query, scales);
  }

  Mode read_rows(const Owned& owned) {
    read_operand(grad_.out, p_.value_size, 1.f, grad_outs_);
    hidden_.start(b_, h_, block_);
    Mode mode = Mode::kVisible;
    for (float* statistic : {row_max_, row_log_sum_, row_dot_}) std::fill_n(statistic + rows_, kBlock - rows_, 0.f);
    auto read = [&](const Strided& from, int64_t size, float* to, int64_t width, float factor, int64_t ahead) {
      from.read_rows(from.offset(b_, h_, first_row_), rows_, size, to, width, factor, ahead);
    };
    read(p_.query, p_.key_size, query_rows_, key_width_, paired() ? 1.f : p_.scale, 0);
    read(grad_.out, p_.value_size, grad_out_rows_, value_width_, 1.f, 0);
    read(p_.out, p_.value_size, outs_, p_.value_size, 1.f, in_rows_ ? to_next_rows(p_.out) : 0);
    for (int i = 0; i < rows_; ++i) {
      const RowFacts facts(p_, grad_, owned, hidden_, b_, h_, first_row_ + i, grad_out_rows_ + i * value_width_, outs_ + i * p_.value_size);
      row_max_[i] = facts.max, row_log_sum_[i] = facts.log_sum, row_dot_[i] = facts.dot;
      if (facts.as_written) mode = Mode::kAsWritten;
    }
    if (paired()) {
      Pairs::round_rows(query_rows_, key_width_, rows_, key_width_, query_rows_);
      Pairs::round_rows(grad_out_rows_, value_width_, rows_, value_width_, grad_out_rows_);
    }
    return mode;
  }

  // Fills the panel's columns of weights_ and grad_scores_, and adds its share of the query's gradient.
  void differentiate_panel(const KeyWalk& walk, Mode mode, int panel, const Step& keys, const Step& values) {
    const Span span = span_of(walk, mode, panel);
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
      through_softmax<true, kPanelVecs>(walk, mode, span, panel, weights.from(span.first), grad_scores.from(span.first));
    } else {
      with_vectors(panel, [&]<int Vecs>() {
        through_softmax<false, Vecs>(walk, mode, span, panel, weights.from(span.first), grad_scores.from(span.first));
      });
    }
    weighted_sums<kBlock>(keys, span, panel, grad_scores.row(span.first), p_.key_size, nullptr, grad_queries_);
  }

  template <bool Extras, int Vecs>
  void through_softmax(const KeyWalk& walk, Mode mode, Span span, int panel, Panel weights, Panel grad_scores) {
    const Dropout dropout(p_, b_, h_);
    const bool as_written = mode == Mode::kAsWritten;
    const bool cuts_hidden = span.hides && !(as_written && p_.hidden_adds_score);
    const float *const scores = scores_, *const grad_weights = grad_weights_;
    const int first_row = panel * kPanel;
    each_chunk<Vecs>(span.count, [&]<int N>(int first) __attribute__((always_inline)) {
      Vec chunk[N];
      ATTNPASS_UNROLL
      for (int n = 0; n < N; ++n) {
        const int row = first_row + n % Vecs * kLanes;
        chunk[n] = load(scores + in_panel<Vecs>(first, n)) - load(row_max_ + row) - load(row_log_sum_ + row);
      }
      exp_nonpositive(chunk);
      ATTNPASS_UNROLL
      for (int n = 0; n < N; ++n) {
        const int k = first + n / Vecs, v = n % Vecs, lane = v * kLanes, i = k * kPanel + lane;
        const int32_t key = walk.keys[span.first + k];
        const Vec kept = Extras && p_.dropout ? dropout_factor(dropout, key, panel, v) : splat(1.f);
        Vec grad = chunk[n] * (load(grad_weights + i) * kept - load(row_dot_ + first_row + lane));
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

  // Turns each key's row into pairs of neighbouring queries, in place.
  void round_factors(float* factors, int keys, float scale) const {
    for (float* row = factors; row < factors + keys * kBlock; row += kBlock) {
      if (rows_ % 2) row[rows_] = 0.f;
      for (int i = 0; i < rows_; i += kLanes) narrow(reinterpret_cast<c10::BFloat16*>(row) + i, load(row + i) * scale);
    }
  }

  // to[key] += the sum over the block's rows of factors[key][row] * rows[row]
  void add_to_keys(const KeyWalk& walk, const float* factors, float* rows, int64_t size, float* to) {
    const int64_t width = round_up(size, kPanel);
    const bool in_place = width == size && walk.adjacent();
    const Scalars left{factors, kBlock, 1};
    for (int64_t d = 0; d < width; d += kPanel) {
      const Panel right{rows + d, width}, sums{in_place ? to + walk.keys[0] * size + d : step_sums_ + d, width};
      if (!paired()) {
        in_place ? multiply_add(left, right, sums, walk.count, rows_) : multiply(left, right, sums, walk.count, rows_);
      } else if (in_place) {
        multiply_add_pairs(p_.matrix_unit, left, right, sums, walk.count, ceil_div(rows_, 2), nullptr);
      } else {
        multiply_pairs(p_.matrix_unit, left, right, sums, walk.count, ceil_div(rows_, 2), 1.f);
      }
    }
    for (int k = 0; !in_place && k < walk.count; ++k) {
      float* __restrict total = to + walk.keys[k] * size;
      const float* __restrict added = step_sums_ + k * width;
      for (int64_t d = 0; d < size; ++d) total[d] += added[d];
    }
  }

  const Gradients& grad_;
  Items items_;
  KeySums key_sums_, value_sums_;
  RowBackward few_;
  HiddenKeys hidden_;
  int64_t key_width_, value_width_;
  Scratch grad_outs_, grad_queries_, query_rows_, grad_out_rows_, slopes_, grad_weights_, weights_, grad_scores_, step_sums_, outs_;
  float row_max_[kBlock], row_log_sum_[kBlock], row_dot_[kBlock];
};

}  // namespace attnpass
