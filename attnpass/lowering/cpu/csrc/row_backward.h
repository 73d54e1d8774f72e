// What backward knows of a row, and the backward pass for a few queries.
#pragma once

#include "hidden.h"
#include "shares.h"

namespace attnpass {

struct Gradients {
  Strided out, log_sum_exp;  // given
  Strided query;             // written once per row and share of the keys
  // Summed in float32. One thread owns each part, which makes the sums deterministic.
  Strided key, value, bias;
  Strided row_dot;  // grad_out . out - grad_lse, from which the gradient of the sinks follows
};

// The parts of the gradients that one task writes.
struct Owned {
  int64_t key_slice;  // its batch entry of Gradients::key and value
  Strided grad_query;
  KeyShare keys;
};

// One key head's gradient for K or V, whose rows are adjacent, while a task adds to its share of them.
class KeySums {
 public:
  KeySums(const Problem& p, const Strided& result, int64_t size)
      : p_(p), result_(result), size_(size), is_one_visit_(Items(p).per_kv_head() == 1 && p.are_few(p.queries)),
        is_staged_(!is_one_visit_ && result.dtype != Dtype::kFloat32), staged_(is_staged_ ? p.keys * size : 0) {}

  void start(const Owned& owned, int64_t kv_head) {
    head_ = result_.offset(owned.key_slice, kv_head, 0), share_ = owned.keys;
    if (is_one_visit_ && !p_.plan) return;  // every row will be written
    each_run([&](int64_t first, int64_t count) {
      is_staged_ ? void(std::fill_n(staged_ + first, count, 0.f)) : result_.fill(head_ + first, count, 0.f);
    });
  }

  float* floats() const { return is_staged_ ? +staged_ : result_.floats(head_); }

  // A single visit writes each row at once, in the result's own type.
  void add(const float* factors, const float* rows, int count, const KeyWalk& walk) const {
    if (!is_one_visit_) return outer_products<true>(factors, rows, count, size_, walk, floats());
    with_element_type(result_.dtype, [&](auto element) {
      outer_products<false>(factors, rows, count, size_, walk, static_cast<decltype(element)*>(result_.data) + head_);
    });
  }

  void finish() const {
    if (is_staged_) each_run([&](int64_t first, int64_t count) { result_.write(head_ + first, count, staged_ + first); });
  }

 private:
  template <class Body>
  void each_run(Body body) const {
    for (int64_t key = share_.index * KeyShare::kRun; key < p_.keys; key += share_.count * KeyShare::kRun) {
      body(key * size_, std::min<int64_t>(KeyShare::kRun, p_.keys - key) * size_);
    }
  }

  const Problem& p_;
  const Strided& result_;
  const int64_t size_;
  const bool is_one_visit_, is_staged_;
  Scratch staged_;
  int64_t head_ = 0;
  KeyShare share_;
};

struct RowFacts {
  float max, log_sum, dot;
  bool as_written;

  RowFacts(const Problem& p, const Gradients& grad, const Owned& owned, HiddenKeys& hidden, int64_t b, int64_t h,
           int64_t row, const float* grad_out, const float* out) {
    typedef double WideVec __attribute__((vector_size(32)));
    const int64_t at = p.row_max.offset(b, h, row);
    WideVec sums[2] = {};
    int64_t d = 0;
    for (; d + 8 <= p.value_size; d += 8) {
      for (int i = 0; i < 2; ++i) sums[i] += __builtin_convertvector(load<Quad>(grad_out + d + 4 * i) * load<Quad>(out + d + 4 * i), WideVec);
    }
    sums[0] += sums[1];
    double total = (sums[0][0] + sums[0][1]) + (sums[0][2] + sums[0][3]) - (grad.log_sum_exp ? *grad.log_sum_exp.floats(at) : 0.f);
    for (; d < p.value_size; ++d) total += grad_out[d] * out[d];
    dot = total, max = *p.row_max.floats(at), log_sum = *p.row_log_sum.floats(at);
    if (owned.keys.index == 0) *grad.row_dot.floats(at) = dot;
    as_written = max == -kInf ? p.empty_is_nan : hidden.judge(h, row, max) != Verdict::kSettled;
    if (max == -kInf) max = p.empty_is_nan ? kNaN : 0.f;
  }
};

class RowBackward : RowScores {
 public:
  RowBackward(const Problem& p, const Gradients& grad)
      : RowScores(p), grad_(grad), hidden_(p), grad_outs_(kMostRows * value_width_), grad_queries_(kMostRows * key_width_),
        grad_scores_(kMostRows * kStep), spare_(p.value_size) {}

  void run(const Rows& rows, const Owned& owned, const KeySums& key_sums, const KeySums& value_sums) {
    start(rows);
    read_rows(grad_.out, p_.value_size, grad_outs_);
    const int count = rows.count();
    Mode mode = Mode::kVisible;
    hidden_.start(rows.b, rows.first_head, rows.first_query / kBlock);
    for (int row = 0; row < count; ++row) {
      const RowFacts facts(p_, grad_, owned, hidden_, rows.b, rows.head(row), rows.query(row), grad_outs_ + row * value_width_,
                           p_.out.row(rows.offset(p_.out, row), p_.value_size, spare_));
      row_max_[row] = facts.max, row_log_sum_[row] = facts.log_sum, row_dot_[row] = facts.dot;
      if (facts.as_written) mode = Mode::kAsWritten;
    }
    std::fill_n(+grad_queries_, count * key_width_, 0.f);
    for (KeyWalk keys = walk(mode, owned.keys); keys.next();) {
      raw_scores(keys);
      values_.take(keys);
      values_.visit(0, keys.count,
                    [&](auto values) { dot_products<ByRow>(grad_outs_, count, value_width_, values, grad_scores_); });
      for (int row = 0; row < count; ++row) through_softmax(keys, mode, row);
      keys_.visit(0, keys.count, [&](auto visited) {
        visited.ahead = 0;
        add_weighted<ByRow>(grad_scores_, count, key_width_, visited, kOnes.data(), grad_queries_);
      });
      value_sums.add(scores_, grad_outs_, count, keys), key_sums.add(grad_scores_, queries_, count, keys);
    }
    for (int row = 0; row < count; ++row) {
      owned.grad_query.write(rows.offset(owned.grad_query, row), p_.key_size, grad_queries_ + row * key_width_, p_.scale);
    }
  }

 private:
  // Turns a row's scores into weights, and the gradients of its weights into those of its scores.
  void through_softmax(const KeyWalk& keys, Mode mode, int row) {
    float *const scores = scores_of(row), *const grads = grad_scores_ + row * kStep;
    float slopes[kStep];
    for (int k = 0; p_.softcap && k < keys.count; k += kLanes) store(slopes + k, slope_of_cap(p_, load(scores + k)));
    const bool masks = mask_scores(keys, mode, row), as_written = mode == Mode::kAsWritten;
    const Dropout dropout(p_, rows_.b, rows_.head(row));
    for (int k = 0; k < keys.count; k += kLanes) {
      const Vec weights = exp_nonpositive(load(scores + k) - row_max_[row] - row_log_sum_[row]);
      const Vec kept = p_.dropout ? dropout_factor(dropout, keys, row, k) : splat(1.f);
      auto if_shown = [&](Vec x, bool adds) { return !masks || (as_written && adds) ? x : load<Flags>(shown_ + k) ? x : Vec{}; };
      const Vec grad = weights * (load(grads + k) * kept - row_dot_[row]);
      if (grad_.bias) add_to_bias(keys, row, k, if_shown(grad, p_.hidden_adds_bias));
      store(scores + k, weights * kept);
      store(grads + k, if_shown(p_.softcap ? grad * load(slopes + k) : grad, p_.hidden_adds_score));
    }
  }

  void add_to_bias(const KeyWalk& keys, int row, int first, Vec grad) const {
    float* to = grad_.bias.floats(rows_.offset(grad_.bias, row));
    for (int lane = 0; lane < std::min(kLanes, keys.count - first); ++lane) {
      to[keys.keys[first + lane] * grad_.bias.column_stride] += grad[lane];
    }
  }

  const Gradients& grad_;
  HiddenKeys hidden_;
  Scratch grad_outs_, grad_queries_, grad_scores_, spare_;
  float row_max_[kMostRows], row_log_sum_[kMostRows], row_dot_[kMostRows];
};

}  // namespace attnpass
