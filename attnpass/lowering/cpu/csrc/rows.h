// What forward and backward share for a few queries, where a panel would be mostly empty: decoding, and a block's tail.
#pragma once

#include "dots.h"
#include "softmax.h"

namespace attnpass {

constexpr int kMostRows = 64;

// Some neighbouring queries of one block, in heads that share K, V and the mask.
struct Rows {
  int64_t b, first_head, first_query;
  int heads, queries;

  int count() const { return heads * queries; }
  int64_t head(int row) const { return heads == 1 ? first_head : first_head + row / queries; }
  int64_t query(int row) const { return first_query + (heads == 1 ? row : row % queries); }
  Rows only(int row) const { return {b, head(row), query(row), 1, 1}; }
  int64_t offset(const Strided& tensor, int row) const { return tensor.offset(b, head(row), query(row)); }
};

// Whether so many queries would leave a third of a panel empty.
constexpr bool are_few(int64_t queries) { return 3 * queries < 2 * kPanel; }

// The last queries of a block, if they would leave most of a panel empty.
constexpr int in_tail(int queries) { return 2 * (queries % kPanel) <= kPanel ? queries % kPanel : 0; }

class RowScores {
 protected:
  explicit RowScores(const Problem& p)
      : p_(p), key_width_(round_up(p.key_size, kLanes)), value_width_(round_up(p.value_size, kLanes)),
        queries_(kMostRows * key_width_), scores_(kMostRows * kStep), spare_(kStep * std::max(key_width_, value_width_)) {}

  void start(const Rows& rows) {
    rows_ = rows;
    key_head_ = p_.key.offset(rows.b, p_.kv_head(rows.first_head), 0);
    value_head_ = p_.value.offset(rows.b, p_.kv_head(rows.first_head), 0);
    read_rows(p_.query, p_.key_size, queries_);
    for (int64_t i = 0; i < rows.count() * key_width_; i += kLanes) store(queries_ + i, load(queries_ + i) * p_.scale);
  }

  void read_rows(const Strided& from, int64_t size, float* to) const {
    const int64_t width = round_up(size, kLanes);
    for (int row = 0; row < rows_.count(); ++row) {
      store(to + (row + 1) * width - kLanes, Vec{});
      from.read(rows_.offset(from, row), size, to + row * width);
    }
  }

  KeyWalk walk(Mode mode, KeyShare share) const {
    const Word wanted = low_bits(rows_.queries) << (rows_.first_query % kBlock);
    return {p_, mode, rows_.b, rows_.first_head, rows_.first_query / kBlock, wanted, share};
  }

  // Leaves the scaled and capped products in scores_.
  void raw_scores(const KeyWalk& walk) {
    with_visited(p_.key, key_head_, p_.key_size, walk, spare_,
                 [&](auto keys) { dot_products(queries_, rows_.count(), key_width_, keys, scores_); });
    for (int row = 0; p_.softcap && row < rows_.count(); ++row) {
      for (int k = 0; k < walk.count; k += kLanes) store(scores_of(row) + k, capped(p_, load(scores_of(row) + k)));
    }
  }

  float* scores_of(int row) const { return scores_ + row * kStep; }

  // Masks a row's scores, and pads them with -inf. Returns whether shown_ was filled.
  bool mask_scores(const KeyWalk& walk, Mode mode, int row) {
    float* const scores = scores_of(row);
    const int padded = round_up(walk.count, kLanes);
    const bool biased = p_.bias && (mode == Mode::kAsWritten || !all_zero_bias());
    const bool masks = biased || mode == Mode::kAsWritten || (!walk.all_full && rows_.queries > 1);
    if (masks) {
      const int bit = rows_.query(row) % kBlock;
      for (int k = 0; k < padded; ++k) shown_[k] = -int32_t(walk.words[k] >> bit & 1);
      if (biased) read_bias(walk, row);
      for (int k = 0; k < padded; k += kLanes) {
        store(scores + k, masked(p_, mode, load(scores + k), biased ? load(bias_ + k) : Vec{}, load<Flags>(shown_ + k)));
      }
    }
    if (padded > walk.count) {
      float* const last = scores + padded - kLanes;
      store(last, flags_from_bits(low_bits(walk.count % kLanes)) ? load(last) : splat(-kInf));
    }
    return masks;
  }

  Vec dropout_factor(const Dropout& dropout, const KeyWalk& walk, int row, int k) const {
    return dropout.factor(UintVec{} + uint32_t(rows_.query(row)), load<UintVec>(walk.keys + k));
  }

  const Problem& p_;
  const int64_t key_width_, value_width_;
  Scratch queries_, scores_, spare_;
  Rows rows_{};
  int64_t key_head_ = 0, value_head_ = 0;
  int32_t shown_[kStep];

 private:
  bool all_zero_bias() const {
    return p_.summary(rows_.b, rows_.first_head, rows_.first_query / kBlock).strong_reach == 0.f;
  }

  void read_bias(const KeyWalk& walk, int row) {
    const int64_t first = rows_.offset(p_.bias, row), step = p_.bias.column_stride;
    store(bias_ + round_up(walk.count, kLanes) - kLanes, Vec{});
    if (walk.adjacent()) return p_.bias.read(first + walk.keys[0] * step, walk.count, bias_);
    for (int k = 0; k < walk.count; ++k) p_.bias.read(first + walk.keys[k] * step, 1, bias_ + k);
  }

  float bias_[kStep];
};

struct RowState {
  float max, sum;

  static RowState before_keys(float sink) { return {sink, sink == -kInf ? 0.f : 1.f}; }
};

class RowForward : RowScores {
 public:
  explicit RowForward(const Problem& p) : RowScores(p), totals_(kMostRows * value_width_) {}

  // Leaves each row's state, and its weighted sum of V, not yet divided by the state's sum.
  void attend(Mode mode, const Rows& rows, KeyShare share = {}) {
    start(rows);
    std::fill_n(+totals_, rows.count() * value_width_, 0.f);
    for (int row = 0; row < rows.count(); ++row) {
      states[row] = RowState::before_keys(share.index ? -kInf : p_.sink(rows.b, rows.head(row), rows.query(row)));
    }
    for (KeyWalk keys = walk(mode, share); keys.next();) {
      raw_scores(keys);
      float carry[kMostRows];
      for (int row = 0; row < rows.count(); ++row) mask_scores(keys, mode, row), carry[row] = weigh(keys, row);
      with_visited(p_.value, value_head_, p_.value_size, keys, spare_,
                   [&](auto values) { add_weighted(scores_, rows.count(), value_width_, values, carry, totals_); });
    }
  }

  float* total(int row) const { return totals_ + row * value_width_; }
  RowState states[kMostRows];

 private:
  // Turns a row's scores into weights. Returns the factor by which earlier sums shrink.
  float weigh(const KeyWalk& keys, int row) {
    float* const scores = scores_of(row);
    RowState& state = states[row];
    Vec best = splat(state.max), sum{};
    for (int k = 0; k < keys.count; k += kLanes) best = larger(load(scores + k), best);
    const float top = max_lanes(best);
    const Vec shift = finite_shift(splat(top));
    auto exponentiate = [&]<int N>(int k) __attribute__((always_inline)) {
      Vec weights[N];
      ATTNPASS_UNROLL
      for (int i = 0; i < N; ++i) weights[i] = load(scores + k + i * kLanes) - shift;
      exp_nonpositive(weights);
      ATTNPASS_UNROLL
      for (int i = 0; i < N; ++i) sum += weights[i], store(scores + k + i * kLanes, weights[i]);
    };
    int k = 0;
    for (; k + 2 * kLanes < keys.count; k += 3 * kLanes) exponentiate.template operator()<3>(k);
    for (; k < keys.count; k += kLanes) exponentiate.template operator()<1>(k);
    if (p_.dropout) {
      const Dropout dropout(p_, rows_.b, rows_.head(row));
      for (k = 0; k < keys.count; k += kLanes) store(scores + k, load(scores + k) * dropout_factor(dropout, keys, row, k));
    }
    const float shrink = top == state.max ? 1.f : exp_nonpositive(state.max - shift)[0];
    state = {top, state.sum * shrink + sum_lanes(sum)};
    return shrink;
  }

  Scratch totals_;
};

}  // namespace attnpass
