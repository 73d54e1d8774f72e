// The forward pass for one block of queries.
#pragma once

#include "block.h"
#include "hidden.h"
#include "row.h"

namespace attnpass {

class Forward : QueryBlock {
 public:
  explicit Forward(const Problem& p)
      : QueryBlock(p, takes_pairs(p)), hidden_(p), single_(p), totals_(kBlock * p.value_size),
        value_pairs_(paired() ? kStep / 2 * p.value_size : 0) {}

  void run(int64_t b, int64_t h, int64_t block) {
    hidden_.start(b, h, block);
    if (p_.queries - block * kBlock <= kPanel / 4) {
      for (int64_t row = block * kBlock; row < p_.queries; ++row) run_row(b, h, row);
      return;
    }
    start(b, h, block);
    attend(Mode::kVisible);
    Word uniform = 0;
    for (int row = 0; row < rows_; ++row) {
      const Verdict verdict = hidden_.judge(first_row_ + row, row_max_[row]);
      if (verdict == Verdict::kUniform && row_sum_[row] == 0.f) uniform |= Word{1} << row;
      if (verdict != Verdict::kAsWritten) continue;
      attend(Mode::kAsWritten);
      uniform = 0;
      break;
    }
    float factors[kBlock];
    for (int row = 0; row < kBlock; ++row) factors[row] = row_sum_[row] == 0.f ? 0.f : 1.f / row_sum_[row];
    const Word with_nan = write_rows(totals_, p_.value_size, p_.out, factors);
    // A NaN may have come from a row of V that only a neighbour sees, through a weight of zero.
    const Word suspect = p_.plan ? with_nan : 0;
    for (int row = 0; row < rows_; ++row) {
      if (uniform >> row & 1) {
        write_uniform(b, h, first_row_ + row);
      } else if (suspect >> row & 1) {
        run_row(b, h, first_row_ + row);
      } else {
        finish(b, h, first_row_ + row, {row_max_[row], row_sum_[row]});
      }
    }
  }

 private:
  // Pairs round the weights, which only an output that is rounded as well can afford.
  static bool takes_pairs(const Problem& p) {
    return Pairs::kUsed && p.out.dtype == Dtype::kBFloat16 && p.query.has_pairs(p.key_size) &&
           p.key.has_pairs(p.key_size) && p.value.has_pairs(p.value_size);
  }

  void attend(Mode mode) {
    const int64_t size = p_.value_size;
    std::fill_n(+totals_, panels_ * kPanel * size, 0.f);
    for (int row = 0; row < kBlock; ++row) {
      const RowState state = RowState::before_keys(row < rows_ ? p_.sink(b_, h_, first_row_ + row) : -kInf);
      row_max_[row] = state.max, row_sum_[row] = state.sum;
    }
    for (KeyWalk walk(p_, mode, b_, h_, block_, low_bits(rows_)); walk.next();) {
      const float* keys = keys_.of(walk);
      const float* values = values_.of(walk);
      if (paired()) Pairs::join_rows(values, walk.count, size, value_pairs_);
      for (int panel = 0; panel < panels_; ++panel) {
        const Span span = span_of(walk, mode, panel);
        if (!span.count) continue;
        raw_scores(keys, span, panel);
        mask_scores(walk, mode, span, panel);
        float carry[kPanel];
        softmax_step(scores_, span.count, row_max_ + panel * kPanel, row_sum_ + panel * kPanel, carry);
        if (p_.dropout) drop_weights(walk, span, panel);
        const Panel totals = panel_of(totals_, size, panel);
        if (paired()) {
          Pairs::round_rows(scores_, span.count, kPanel);
          const Scalars columns{value_pairs_ + span.first / 2 * size, 1, size};
          multiply_add<Pairs>(columns, {scores_}, totals, size, ceil_div(span.count, 2), carry);
        } else {
          multiply_add({values + span.first * size, 1, size}, {scores_}, totals, size, span.count, carry);
        }
      }
    }
  }

  void drop_weights(const KeyWalk& walk, Span span, int panel) {
    const Dropout dropout(p_, b_, h_);
    for (int k = 0; k < span.count; ++k) {
      for (int v = 0; v < kPanelVecs; ++v) {
        float* weights = scores_ + k * kPanel + v * kLanes;
        store(weights, load(weights) * dropout_factor(dropout, walk.keys[span.first + k], panel, v));
      }
    }
  }

  void run_row(int64_t b, int64_t h, int64_t row) {
    RowState state = single_.attend(Mode::kVisible, b, h, row);
    const Verdict verdict = hidden_.judge(row, state.max);
    if (verdict == Verdict::kUniform && state.sum == 0.f) return write_uniform(b, h, row);
    if (verdict != Verdict::kSettled) state = single_.attend(Mode::kAsWritten, b, h, row);
    p_.out.write(p_.out.offset(b, h, row), p_.value_size, single_.total(), 1.f / state.sum);
    finish(b, h, row, state);
  }

  void write_uniform(int64_t b, int64_t h, int64_t row) {
    p_.out.write(p_.out.offset(b, h, row), p_.value_size, hidden_.mean_value());
    finish(b, h, row, {hidden_.uniform_score(), float(p_.keys)});
  }

  // Records the row's statistics, and gives a row without any weight its agreed value.
  void finish(int64_t b, int64_t h, int64_t row, RowState state) {
    const int64_t at = p_.row_max.offset(b, h, row);
    *p_.row_max.floats(at) = state.max;
    *p_.row_log_sum.floats(at) = state.sum == 0.f ? 0.f : std::log(state.sum);
    if (state.sum != 0.f) return;
    std::fill_n(+spare_, p_.value_size, p_.empty_is_nan ? kNaN : 0.f);
    p_.out.write(p_.out.offset(b, h, row), p_.value_size, spare_);
  }

  HiddenKeys hidden_;
  SingleRow single_;
  Scratch totals_, value_pairs_;
  float row_max_[kBlock], row_sum_[kBlock];
};

}  // namespace attnpass
