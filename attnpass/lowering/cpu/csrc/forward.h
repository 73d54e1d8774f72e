// The forward pass for one item: a block of queries, or a few queries of some heads.
#pragma once

#include "block.h"
#include "hidden.h"
#include "shares.h"

namespace attnpass {

// Writes a row's results, once the visible keys have been visited.
class RowResults {
 public:
  explicit RowResults(const Problem& p) : p_(p), hidden_(p), few_(p) {}

  // With `share`, leaves each row's state and total in `to` instead, for `join`.
  void run(const Rows& rows, KeyShare share = {}, float* to = nullptr) {
    few_.attend(Mode::kVisible, rows, share);
    if (!to) return settle(rows);
    for (int row = 0; row < rows.count(); ++row, to += floats_per_row(p_)) {
      store(to, few_.states[row]);
      std::copy_n(few_.total(row), p_.value_size, to + 2);
    }
  }

  static int64_t floats_per_row(const Problem& p) { return 2 + p.value_size; }

  // In a fixed order, so the result does not depend on which thread finished last.
  void join(const Rows& rows, const float* shares, int64_t count, int64_t stride) {
    for (int row = 0; row < rows.count(); ++row, shares += floats_per_row(p_)) {
      RowState& state = few_.states[row] = {-kInf, 0.f};
      float* const total = few_.total(row);
      std::fill_n(total, round_up(p_.value_size, kLanes), 0.f);
      for (int64_t share = 0; share < count; ++share) state.max = std::max(state.max, shares[share * stride]);
      for (const float* part = shares; part < shares + count * stride; part += stride) {
        const float factor = part[0] == state.max ? 1.f : exp_nonpositive(splat(part[0] - state.max))[0];
        state.sum += factor * part[1];
        for (int64_t d = 0; d < p_.value_size; ++d) total[d] += factor * part[2 + d];
      }
    }
    settle(rows);
  }

 protected:
  void write_uniform(int64_t b, int64_t h, int64_t row) {
    p_.out.write(p_.out.offset(b, h, row), p_.value_size, hidden_.mean_value());
    finish(b, h, row, {hidden_.uniform_score(), float(p_.keys)});
  }

  // Records the row's statistics, and gives a row without any weight its agreed value.
  void finish(int64_t b, int64_t h, int64_t row, RowState state) {
    const int64_t at = p_.row_max.offset(b, h, row);
    *p_.row_max.floats(at) = state.max;
    *p_.row_log_sum.floats(at) = log_of_sum(splat(state.sum))[0];
    if (state.sum == 0.f) p_.out.fill(p_.out.offset(b, h, row), p_.value_size, p_.empty_is_nan ? kNaN : 0.f);
  }

  const Problem& p_;
  HiddenKeys hidden_;

 private:
  void settle(const Rows& rows) {
    Word as_written = 0, suspect = 0;
    hidden_.start(rows.b, rows.first_head, rows.first_query / kBlock);
    for (int row = 0; row < rows.count(); ++row) {
      const RowState state = few_.states[row];
      const Verdict verdict = hidden_.judge(rows.head(row), rows.query(row), state.max);
      if (verdict == Verdict::kUniform && state.sum == 0.f) {
        write_uniform(rows.b, rows.head(row), rows.query(row));
      } else if (verdict != Verdict::kSettled) {
        as_written |= Word{1} << row;
      } else if (rows.queries > 1 && p_.plan && has_nan(few_.total(row), round_up(p_.value_size, kLanes))) {
        suspect |= Word{1} << row;  // it may have come from a row of V that only a neighbour sees
      } else {
        write(rows, row);
      }
    }
    if (as_written) few_.attend(Mode::kAsWritten, rows);
    for (; as_written; as_written &= as_written - 1) write(rows, std::countr_zero(as_written));
    for (; suspect; suspect &= suspect - 1) run(rows.only(std::countr_zero(suspect)));
  }

  void write(const Rows& rows, int row) {
    p_.out.write(rows.offset(p_.out, row), p_.value_size, few_.total(row), 1.f / few_.states[row].sum);
    finish(rows.b, rows.head(row), rows.query(row), few_.states[row]);
  }

  RowForward few_;
};

class Forward : QueryBlock, public RowResults {
  using QueryBlock::p_;

 public:
  explicit Forward(const Problem& p)
      : QueryBlock(p, p.takes_pairs()), RowResults(p), totals_(kBlock * round_up(p.value_size, kLanes)) {}

  void run_item(const Rows& rows) {
    if (p_.are_few(rows.queries)) return run(rows);
    const int64_t b = rows.b, h = rows.first_head, block = rows.first_query / kBlock;
    const int tail = p_.in_tail(rows.queries);
    if (tail) run({b, h, rows.first_query + rows.queries - tail, 1, tail});
    hidden_.start(b, h, block);
    start(b, h, block, rows.queries - tail);
    attend(Mode::kVisible);
    Word uniform = 0;
    for (int row = 0; hidden_.may_count() && row < rows_; ++row) {
      const Verdict verdict = hidden_.judge(h, first_row_ + row, row_max_[row]);
      if (verdict == Verdict::kUniform && row_sum_[row] == 0.f) uniform |= Word{1} << row;
      if (verdict != Verdict::kAsWritten) continue;
      attend(Mode::kAsWritten);
      uniform = 0;
      break;
    }
    float factors[kBlock], log_sums[kBlock];
    for (int row = 0; row < rows_; row += kLanes) {
      const Vec sums = load(row_sum_ + row);
      store(factors + row, sums == 0.f ? Vec{} : 1.f / sums), store(log_sums + row, log_of_sum(sums));
    }
    std::fill(factors + round_up(rows_, kLanes), factors + panels_ * kPanel, 0.f);
    // A NaN may have come from a row of V that only a neighbour sees, through a weight of zero.
    const Word suspect = write_rows(totals_, p_.value_size, p_.out, factors, bool(p_.plan));
    std::copy_n(row_max_, rows_, p_.row_max.floats(p_.row_max.offset(b, h, first_row_)));
    std::copy_n(log_sums, rows_, p_.row_log_sum.floats(p_.row_max.offset(b, h, first_row_)));
    for (int row = 0; row < rows_; ++row) {
      if (uniform >> row & 1) {
        write_uniform(b, h, first_row_ + row);
      } else if (suspect >> row & 1) {
        run(rows.only(row));
      } else if (row_sum_[row] == 0.f) {
        finish(b, h, first_row_ + row, {row_max_[row], 0.f});
      }
    }
  }

 private:
  void attend(Mode mode) {
    const int64_t size = p_.value_size;
    clear_sums(totals_, size);
    std::fill_n(row_max_, kBlock, -kInf), std::fill_n(row_sum_, kBlock, 0.f);
    for (int row = 0; p_.sinks && row < rows_; ++row) {
      const RowState state = RowState::before_keys(p_.sink(b_, h_, first_row_ + row));
      row_max_[row] = state.max, row_sum_[row] = state.sum;
    }
    for (KeyWalk walk = this->walk(mode); walk.next();) {
      const Step keys = step_of(walk, keys_, key_rows_), values = step_of(walk, values_, value_rows_);
      join_keys(values, walk.count, size);
      for (int panel = 0; panel < panels_; ++panel) {
        const Span span = span_of(walk, mode, panel);
        if (!span.count) continue;
        raw_scores(keys, span, panel);
        mask_scores(walk, mode, span, panel);
        float carry[kPanel];
        with_vectors(panel, [&]<int Vecs>() {
          softmax_step<Vecs>(scores_, span.count, row_max_ + panel * kPanel, row_sum_ + panel * kPanel, carry);
        });
        if (p_.dropout) drop_weights(walk, span, panel);
        weighted_sums<kPanel>(values, span, panel, scores_, size, carry, totals_);
      }
    }
  }

  void drop_weights(const KeyWalk& walk, Span span, int panel) {
    const Dropout dropout(p_, b_, h_);
    for (int k = 0; k < span.count; ++k) {
      for (int v = 0; v * kLanes < rows_in(panel); ++v) {
        float* weights = scores_ + k * kPanel + v * kLanes;
        store(weights, load(weights) * dropout_factor(dropout, walk.keys[span.first + k], panel, v));
      }
    }
  }

  Scratch totals_;
  float row_max_[kBlock], row_sum_[kBlock];
};

}  // namespace attnpass
