// Where backward reads and writes, and what it knows of each row.
#pragma once

#include "hidden.h"
#include "shares.h"
#include "sums.h"
#include "upcoming.h"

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
      : p_(p), result_(result), size_(size), width_(round_up(size, kLanes)),
        is_one_visit_(Items(p).per_kv_head() == 1 && p.takes_groups() && size == width_),
        is_all_written_(is_one_visit_ && (!p.plan || p.plan.hides_nothing())),
        is_staged_(!is_one_visit_ && result.dtype != Dtype::kFloat32), staged_(is_staged_ ? p.keys * size : 0),
        step_sums_((size == width_ ? 1 : kStep) * width_) {
    std::fill_n(+step_sums_, width_, 0.f);
  }

  void start(const Owned& owned, int64_t kv_head) {
    head_ = result_.offset(owned.key_slice, kv_head, 0), share_ = owned.keys;
    if (is_all_written_) return;
    each_run([&](int64_t first, int64_t count) {
      is_staged_ ? void(std::fill_n(staged_ + first, count, 0.f)) : result_.fill(head_ + first, count, 0.f);
    });
  }

  bool is_staged() const { return is_staged_; }
  float* floats() const { return is_staged_ ? +staged_ : result_.floats(head_); }

  // A single visit writes each row at once, in the result's own type.
  void add(const GroupScores& weights, int count, RowList rows, const KeyWalk& walk, Lookahead& ahead) {
    auto sum = [&](RowList to, bool adds) { sum_over_rows(weights, group_size(count), count, walk.count, rows, width_, to, adds, ahead); };
    if (size_ != width_) {
      sum(starts_.of(step_sums_, width_, round_up(walk.count, 4)), false);
      return add_rows(step_sums_, width_, walk);
    }
    const RowList to = is_staged_ ? starts_.of({staged_, Dtype::kFloat32, 0, 0, size_, 1}, 0, walk, step_sums_)
                                  : starts_.of(result_, head_, walk, step_sums_);
    sum(to, !is_one_visit_);
  }

  void add_rows(const float* rows, int64_t width, const KeyWalk& walk) const {
    for (int k = 0; k < walk.count; ++k) {
      float* __restrict total = floats() + walk.keys[k] * size_;
      const float* __restrict added = rows + k * width;
      for (int64_t d = 0; d < size_; ++d) total[d] += added[d];
    }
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
  const int64_t size_, width_;
  const bool is_one_visit_, is_all_written_, is_staged_;
  Scratch staged_, step_sums_;
  RowStarts starts_;
  int64_t head_ = 0;
  KeyShare share_;
};

class RowFacts {
 public:
  RowFacts(const Problem& p, const Gradients& grad) : p_(p), grad_(grad), hidden_(p), spare_(2 * p.value_size) {}

  // Returns how the keys must be visited. `dot` still lacks the product with the output.
  Mode read(const Rows& rows) {
    const int64_t first = rows.offset(p_.row_max), count = rows.count(), padded = round_up(count, kPanel);
    std::fill(max + count, max + padded, 0.f), std::fill(log_sum + count, log_sum + padded, 0.f), std::fill_n(dot, padded, 0.f);
    std::copy_n(p_.row_max.floats(first), count, max), std::copy_n(p_.row_log_sum.floats(first), count, log_sum);
    for (int row = 0; grad_.log_sum_exp && row < count; ++row) dot[row] = -*grad_.log_sum_exp.floats(first + row);
    hidden_.start(rows.b, rows.first_head, rows.block());
    const bool may_count = hidden_.may_count();
    bool as_written = false;
    for (int row = 0; row < count; ++row) {
      if (max[row] == -kInf) {
        as_written |= p_.empty_is_nan, max[row] = p_.empty_is_nan ? kNaN : 0.f;
      } else if (may_count) {
        as_written |= hidden_.judge(rows.head(row), rows.query(row), max[row]) != Verdict::kSettled;
      }
    }
    return as_written ? Mode::kAsWritten : Mode::kVisible;
  }

  void add_output_products(const Rows& rows) {
    typedef float FourFloats __attribute__((vector_size(16)));
    typedef double WideVec __attribute__((vector_size(32)));
    const int64_t size = p_.value_size;
    rows.each([&](int row, int64_t h, int64_t query) {
      const float* out = p_.out.row(p_.out.offset(rows.b, h, query), size, spare_);
      const float* grad = grad_.out.row(grad_.out.offset(rows.b, h, query), size, spare_ + size);
      WideVec sums[2] = {};
      int64_t d = 0;
      for (; d + 8 <= size; d += 8) {
        for (int i = 0; i < 2; ++i) {
          sums[i] += __builtin_convertvector(load<FourFloats>(grad + d + 4 * i) * load<FourFloats>(out + d + 4 * i), WideVec);
        }
      }
      sums[0] += sums[1];
      double total = (sums[0][0] + sums[0][1]) + (sums[0][2] + sums[0][3]) + dot[row];
      for (; d < size; ++d) total += grad[d] * out[d];
      dot[row] = total;
    });
  }

  void write_dots(const Rows& rows, const Owned& owned) const {
    if (owned.keys.index == 0) std::copy_n(dot, rows.count(), grad_.row_dot.floats(rows.offset(p_.row_max)));
  }

  float max[kBlock + kLanes] = {}, log_sum[kBlock + kLanes] = {}, dot[kBlock + kLanes] = {};

 private:
  const Problem& p_;
  const Gradients& grad_;
  HiddenKeys hidden_;
  Scratch spare_;
};

// What one thread's groups and panels share.
struct BackwardState {
  BackwardState(const Problem& p, const Gradients& grad)
      : grad(grad), facts(p, grad), key_sums(p, grad.key, p.key_size), value_sums(p, grad.value, p.value_size),
        ahead(p, 2.5f, {{grad.out, p.value_size}, {grad.query, p.key_size}, {p.out, p.has_few_keys() ? 0 : p.value_size}},
              {{grad.key, key_sums.is_staged() ? 0 : p.key_size}, {grad.value, value_sums.is_staged() ? 0 : p.value_size}}) {}

  const Gradients& grad;
  RowFacts facts;
  KeySums key_sums, value_sums;
  Upcoming ahead;
};

}  // namespace attnpass
