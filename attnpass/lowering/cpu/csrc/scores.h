// One attention call, and what happens to a score between the product and the softmax.
#pragma once

#include <cmath>

#include "plan.h"
#include "product.h"

namespace attnpass {

struct Problem {
  int64_t batches, heads, kv_heads, queries, keys, key_size, value_size;
  Strided query, key, value, bias, sinks;
  Strided out, row_max, row_log_sum;  // a row's log-sum-exp, in two parts so that a huge maximum cannot absorb the sum
  Plan plan;
  float scale, softcap, fill, dropout;
  // A hidden key's score is `fill`, plus each of these two terms that is set.
  bool hidden_adds_score, hidden_adds_bias;
  bool empty_is_nan;
  bool has_rough_sums;  // with pairs, each row's sum need be no finer than bfloat16
  Dtype score_dtype;
  uint64_t seed;
  MatrixUnit matrix_unit;
  int64_t threads;

  // So few that laying the queries across the lanes, and the output back, would take longer than the products.
  // One step then has them all. FEW_KEYS in flash.py relies on the lower limit.
  bool has_few_keys() const { return keys <= 40 || (keys <= kBlock && !has_pairs()); }

  // Whether all queries go in groups. Panels are a little faster, once they are full. With a matrix unit, empty lanes cost little.
  bool takes_groups() const {
    if (has_few_keys()) return true;
    if (uses_unit()) return queries <= 8;
    if (queries <= kBlock && batches * heads < 2 * threads) return true;  // only groups share the keys out in forward
    return queries <= 32 || (queries < kBlock && round_up(queries, kPanel) - queries >= kPanel / 4);
  }

  // The last of a block's queries go in groups too, if they would leave much of a panel empty.
  int in_tail(int count) const {
    const int rest = count % kPanel;
    return rest <= (uses_unit() ? 8 : has_pairs() ? kPanel / 2 : kPanel * 5 / 32 * 4) ? rest : 0;
  }

  // Pairs round the weights, which needs an output or scores that eager rounds as well.
  bool has_pairs() const {
    return (Pairs::kUsed || matrix_unit) && (out.dtype == Dtype::kBFloat16 || score_dtype == Dtype::kBFloat16) &&
           query.has_pairs(key_size) && key.has_pairs(key_size) && value.has_pairs(value_size);
  }
  bool uses_unit() const { return matrix_unit && has_pairs(); }

  float dropout_gain() const { return dropout < 1.f ? 1.f / (1.f - dropout) : 0.f; }
  int64_t kv_head(int64_t h) const { return heads == kv_heads ? h : h / (heads / kv_heads); }
  int64_t blocks() const { return ceil_div(queries, kBlock); }
  BiasSummary summary(int64_t b, int64_t h, int64_t block) const {
    return plan ? plan.summary(b, h, block) : BiasSummary{kInf, -kInf, 0.f, 0.f};
  }
  float sink(int64_t b, int64_t h, int64_t row) const { return sinks ? *sinks.floats(sinks.offset(b, h, row)) : -kInf; }
};

// kVisible leaves hidden and faint keys out. kAsWritten visits every key with the score that eager gives
// it, and serves the rows in which those keys may have weight.
enum class Mode { kVisible, kAsWritten };

ATTNPASS_INLINE Vec capped(const Problem& p, Vec score) { return tanh(score * (1.f / p.softcap)) * p.softcap; }

ATTNPASS_INLINE Vec slope_of_cap(const Problem& p, Vec capped_score) {
  const Vec squashed = capped_score * (1.f / p.softcap);
  return 1.f - squashed * squashed;
}

// In 16 bits a large fill swallows the score, or overflows, and that decides what an empty row gives.
__attribute__((noinline)) inline Vec rounded_if_faint(const Problem& p, Vec score) {
  with_element_type(p.score_dtype, [&](auto element) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (score[lane] < kFaint) score[lane] = static_cast<float>(static_cast<decltype(element)>(score[lane]));
    }
  });
  return score;
}

ATTNPASS_INLINE Vec masked(const Problem& p, Mode mode, Vec score, Vec bias, Flags shown) {
  const Vec biased = bias == -kInf ? bias : score + bias;
  if (mode == Mode::kVisible) return shown ? biased : splat(-kInf);
  const Vec added = p.hidden_adds_bias ? bias + p.fill : splat(p.fill);
  const Vec hidden = p.hidden_adds_score ? (added == -kInf ? added : score + added) : added;
  const Vec result = shown ? biased : hidden;
  return p.score_dtype == Dtype::kFloat32 ? result : rounded_if_faint(p, result);
}

// Dropout is a hash of the position, so that backward sees the same choice without storing it.
template <class T>
ATTNPASS_INLINE T mixed(T x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// The seeds of one head. A row's seed is `row_seed` plus its query.
struct Dropout {
  Dropout(const Problem& p, int64_t b, int64_t h) {
    const uint64_t stream = (p.seed + b * p.heads + h) * 0x9e3779b97f4a7c15ull;
    row_seed = stream >> 32, key_seed = mixed(static_cast<uint32_t>(stream));
  }

  uint32_t row_seed, key_seed;
};

class DropoutLanes {
 public:
  DropoutLanes() = default;
  ATTNPASS_INLINE DropoutLanes(const Problem& p, UintVec row_seeds, UintVec key_seeds)
      : rows_(mixed(row_seeds)), key_seeds_(key_seeds),
        threshold_(static_cast<uint32_t>(std::min(p.dropout * 4294967296.0, 4294967295.0))),
        gain_(p.dropout_gain()) {}

  ATTNPASS_INLINE Flags keeps(UintVec keys) const { return mixed(rows_ ^ (keys * 0x9e3779b1u + key_seeds_)) >= threshold_; }
  ATTNPASS_INLINE Vec factor(UintVec keys) const { return keeps(keys) ? splat(gain_) : Vec{}; }

 private:
  UintVec rows_, key_seeds_;
  uint32_t threshold_;
  float gain_;
};

}  // namespace attnpass
