// Decides whether the keys that a row skipped really had no weight.
#pragma once

#include <utility>
#include <vector>

#include "scores.h"

namespace attnpass {

enum class Verdict {
  kSettled,    // the visible keys give the answer
  kUniform,    // every key has the same score, so the answer is the mean of V
  kAsWritten,  // compute it the long way
};

class HiddenKeys {
 public:
  explicit HiddenKeys(const Problem& p) : p_(p), spare_(std::max(p.key_size, p.value_size)) {}

  void start(int64_t b, int64_t h, int64_t block) {
    b_ = b, h_ = h;
    bias_ = p_.summary(b, h, block);
    fills_ = p_.plan && p_.plan.header().instructions && p_.fill != -kInf;
    highest_fill_ = !fills_ ? -kInf : p_.fill + (p_.hidden_adds_bias ? bias_.strong_reach : 0.f);
  }

  bool may_count() const { return std::max(highest_fill_, bias_.faint_max) != -kInf; }

  // `row_max` is the row's largest visible score. `h` shares its keys and its mask with the head given to start().
  Verdict judge(int64_t h, int64_t row, float row_max) {
    const float highest = std::max(highest_fill_, bias_.faint_max);
    // No finite score makes up for the most negative float, which spares a pass over K.
    if (highest == -kInf || (highest < -3e38f && row_max > -1e30f)) return Verdict::kSettled;
    const bool scores_count = bias_.faint_max != -kInf || p_.hidden_adds_score;
    const float reach = scores_count ? score_reach(h, row) : 0.f;
    constexpr float kUnderflow = 104.f;  // e^-104 is zero in float32
    if (highest + reach < row_max - kUnderflow) return Verdict::kSettled;
    if (row_max != -kInf || p_.dropout) return Verdict::kAsWritten;
    return all_alike(reach) ? Verdict::kUniform : Verdict::kAsWritten;
  }

  float uniform_score() const { return fills_ ? p_.fill : bias_.faint_max; }

  const float* mean_value() {
    const int64_t kv_head = p_.kv_head(h_);
    if (!first_visit(mean_of_)) return mean_.data();
    std::vector<double> total(p_.value_size);
    for (int64_t key = 0; key < p_.keys; ++key) {
      const float* value = p_.value.row(p_.value.offset(b_, kv_head, key), p_.value_size, spare_);
      for (int64_t d = 0; d < p_.value_size; ++d) total[d] += value[d];
    }
    mean_.resize(p_.value_size);
    for (int64_t d = 0; d < p_.value_size; ++d) mean_[d] = total[d] / p_.keys;
    return mean_.data();
  }

 private:
  bool all_alike(float reach) const {
    auto absorbs = [](float fill, float term) { return fill + term == fill && fill - term == fill; };
    const bool any_faint = bias_.has_faint() || bias_.strong_reach == kInf;
    if (fills_) return !any_faint && absorbs(p_.fill, reach + (p_.hidden_adds_bias ? bias_.strong_reach : 0.f));
    return !p_.plan.header().instructions && bias_.faint_min == bias_.faint_max && absorbs(bias_.faint_max, reach);
  }

  bool first_visit(int64_t& last_head) const {
    const int64_t head = b_ * p_.kv_heads + p_.kv_head(h_);
    return std::exchange(last_head, head) != head;
  }

  float squared_norm(const Strided& rows, int64_t offset) const {
    const float* x = rows.row(offset, p_.key_size, spare_);
    Vec sums{};
    int64_t d = 0;
    for (; d + kLanes <= p_.key_size; d += kLanes) sums += load(x + d) * load(x + d);
    float total = sum_lanes(sums);
    for (; d < p_.key_size; ++d) total += x[d] * x[d];
    return total;
  }

  // A bound on |score| for this row, by Cauchy-Schwarz.
  float score_reach(int64_t h, int64_t row) {
    if (first_visit(norm_of_)) {
      key_norm_ = 0.f;
      for (int64_t key = 0; key < p_.keys; ++key) {
        const float norm = squared_norm(p_.key, p_.key.offset(b_, p_.kv_head(h_), key));
        key_norm_ = norm > key_norm_ || norm != norm ? norm : key_norm_;
      }
    }
    const float norm = squared_norm(p_.query, p_.query.offset(b_, h, row));
    const float reach = 1.001f * std::abs(p_.scale) * std::sqrt(norm) * std::sqrt(key_norm_);
    return p_.softcap && reach > p_.softcap ? p_.softcap : reach;
  }

  const Problem& p_;
  Scratch spare_;
  int64_t b_ = 0, h_ = 0, norm_of_ = -1, mean_of_ = -1;
  BiasSummary bias_{};
  bool fills_ = false;
  float highest_fill_ = -kInf, key_norm_ = 0.f;
  std::vector<float> mean_;
};

}  // namespace attnpass
