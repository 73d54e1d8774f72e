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

  template <class Body>
  ATTNPASS_INLINE void each(Body body) const {
    for (int h = 0; h < heads; ++h) {
      for (int i = 0; i < queries; ++i) body(h * queries + i, first_head + h, first_query + i);
    }
  }
};

class RowScores {
 protected:
  explicit RowScores(const Problem& p)
      : p_(p), key_width_(round_up(p.key_size, kLanes)), value_width_(round_up(p.value_size, kLanes)),
        step_(step_for(p)), queries_(kMostRows * key_width_), scores_(kMostRows * kStep),
        keys_(p.key, p.key_size, step_ * p.key.row_stride, p.heads / p.kv_heads * p.queries),
        values_(p.value, p.value_size, step_ * p.value.row_stride, p.heads / p.kv_heads * p.queries) {}

  // A step's rows should stay in the first-level cache while all queries pass over them.
  static int step_for(const Problem& p) {
    const int64_t floats = p.key.dtype == Dtype::kFloat32 ? 4096 : 8192;
    return std::clamp<int64_t>(floats / p.key_size / 32 * 32, 32, kStep);
  }

  void start(const Rows& rows) {
    rows_ = rows;
    const int64_t kv_head = p_.kv_head(rows.first_head);
    keys_.turn_to(rows.b, kv_head), values_.turn_to(rows.b, kv_head);
    read_rows(p_.query, p_.key_size, queries_, p_.scale);
    rows.each([&](int row, int64_t h, int64_t query) {
      bit_[row] = query % kBlock, bias_rows_[row] = p_.bias.offset(rows.b, h, query);
      has_bias_[row] = p_.bias && p_.summary(rows.b, h, query / kBlock).strong_reach != 0.f;
    });
  }

  void read_rows(const Strided& from, int64_t size, float* to, float factor = 1.f) const {
    const int64_t width = round_up(size, kLanes);
    for (int row = 0; row < rows_.count(); row += rows_.queries) {
      from.read_rows(rows_.offset(from, row), rows_.queries, size, to + row * width, width, factor);
    }
  }

  KeyWalk walk(Mode mode, KeyShare share) {
    const Word wanted = low_bits(rows_.queries) << (rows_.first_query % kBlock);
    return {p_, mode, rows_.b, rows_.first_head, rows_.first_query / kBlock, wanted, last_tile_, share, step_};
  }

  // Leaves the scaled and capped products in scores_.
  void raw_scores(const KeyWalk& walk) {
    keys_.take(walk);
    keys_.visit(0, walk.count, [&](auto keys) { dot_products<ByRow>(queries_, rows_.count(), key_width_, keys, scores_); });
    for (int row = 0; p_.softcap && row < rows_.count(); ++row) {
      for (int k = 0; k < walk.count; k += kLanes) store(scores_of(row) + k, capped(p_, load(scores_of(row) + k)));
    }
  }

  float* scores_of(int row) const { return scores_ + row * kStep; }

  // Masks a row's scores, and pads them with -inf. Returns whether shown_ was filled.
  bool mask_scores(const KeyWalk& walk, Mode mode, int row) {
    float* const scores = scores_of(row);
    const int padded = round_up(walk.count, kLanes);
    const bool biased = has_bias_[row] || (p_.bias && mode == Mode::kAsWritten);
    const bool masks = mode == Mode::kAsWritten || (!walk.all_full && rows_.queries > 1);
    for (int k = 0; masks && k < padded; ++k) shown_[k] = -int32_t(walk.words[k] >> bit_[row] & 1);
    if (biased) read_bias(walk, row);
    for (int k = 0; (masks || biased) && k < padded; k += kLanes) {
      const Flags shown = masks ? load<Flags>(shown_ + k) : ~Flags{};
      store(scores + k, masked(p_, mode, load(scores + k), biased ? load(bias_ + k) : Vec{}, shown));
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
  const int step_;
  Scratch queries_, scores_;
  HeadRows keys_, values_;
  Rows rows_{};
  int32_t shown_[kStep];

 private:
  void read_bias(const KeyWalk& walk, int row) {
    const int64_t first = bias_rows_[row], step = p_.bias.column_stride;
    store(bias_ + round_up(walk.count, kLanes) - kLanes, Vec{});
    if (walk.adjacent()) return p_.bias.read(first + walk.keys[0] * step, walk.count, bias_);
    for (int k = 0; k < walk.count; ++k) p_.bias.read(first + walk.keys[k] * step, 1, bias_ + k);
  }

  LastTile last_tile_;
  float bias_[kStep];
  int64_t bias_rows_[kMostRows];
  uint8_t bit_[kMostRows];
  bool has_bias_[kMostRows];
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
    rows.each([&](int row, int64_t h, int64_t query) {
      states[row] = RowState::before_keys(share.index ? -kInf : p_.sink(rows.b, h, query));
    });
    for (KeyWalk keys = walk(mode, share); keys.next();) {
      raw_scores(keys);
      float carry[kMostRows];
      for (int row = 0; row < rows.count(); ++row) mask_scores(keys, mode, row), carry[row] = weigh(keys, row);
      values_.take(keys);
      values_.visit(0, keys.count,
                    [&](auto values) { add_weighted<ByRow>(scores_, rows.count(), value_width_, values, carry, totals_); });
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
    for (; k + 3 * kLanes < keys.count; k += 4 * kLanes) exponentiate.template operator()<4>(k);
    for (; k + kLanes < keys.count; k += 2 * kLanes) exponentiate.template operator()<2>(k);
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
