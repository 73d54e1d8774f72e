// Attention for one query, with the head dimension across the lanes. It serves decoding, where a panel
// of queries would be mostly empty, and it reads no key that the query does not see.
#pragma once

#include "keys.h"
#include "softmax.h"

namespace attnpass {

struct RowState {
  float max, sum;

  static RowState before_keys(float sink) { return {sink, sink == -kInf ? 0.f : 1.f}; }
};

class SingleRow {
 public:
  explicit SingleRow(const Problem& p)
      : p_(p), query_(p.key_size), spare_(std::max(p.key_size, p.value_size)), step_total_(p.value_size),
        total_(p.value_size) {}

  // Leaves the weighted sum of V, not yet divided by the state's sum, in total().
  RowState attend(Mode mode, int64_t b, int64_t h, int64_t row) {
    p_.query.read(p_.query.offset(b, h, row), p_.key_size, query_);
    for (int64_t d = 0; d < p_.key_size; ++d) query_[d] *= p_.scale;
    std::fill_n(+total_, p_.value_size, 0.f);
    RowState state = RowState::before_keys(p_.sink(b, h, row));
    for (KeyWalk walk(p_, mode, b, h, row / kBlock, Word{1} << (row % kBlock)); walk.next();) {
      const float best = std::max(state.max, score(walk, mode, b, h, row));
      const Vec shift = finite_shift(splat(best));
      const float shrink = exp_nonpositive(state.max - shift)[0];
      Vec sum{};
      for (int k = 0; k < walk.count; k += kLanes) {
        Vec weights = exp_nonpositive(load(weights_ + k) - shift);
        sum += weights;
        if (p_.dropout) weights *= Dropout(p_, b, h).factor(UintVec{} + uint32_t(row), key_numbers(walk, k));
        store(weights_ + k, weights);
      }
      state = {best, state.sum * shrink + sum_lanes(sum)};
      weigh_values(walk, p_.value.offset(b, p_.kv_head(h), 0));
      for (int64_t d = 0; d < p_.value_size; ++d) total_[d] = total_[d] * shrink + step_total_[d];
    }
    return state;
  }

  const float* total() const { return total_; }

 private:
  static UintVec key_numbers(const KeyWalk& walk, int first) {
    UintVec numbers{};
    for (int lane = 0; lane < kLanes && first + lane < walk.count; ++lane) numbers[lane] = walk.keys[first + lane];
    return numbers;
  }

  // Calls `body` with a function from a key to `count` adjacent elements of its row, in their own type if possible.
  template <class Body>
  ATTNPASS_INLINE void with_rows(const Strided& rows, int64_t corner, int64_t count, Body body) {
    const int64_t stride = rows.row_stride;
    if (rows.column_stride != 1) return body([&](int64_t key) { return rows.row(corner + key * stride, count, spare_); });
    with_element_type(rows.dtype, [&](auto element) {
      const auto* first = static_cast<const decltype(element)*>(rows.data) + corner;
      body([=](int64_t key) { return first + key * stride; });
    });
  }

  // Fills weights_ with the step's scores, padded with -inf, and returns the largest.
  float score(const KeyWalk& walk, Mode mode, int64_t b, int64_t h, int64_t row) {
    const int64_t size = p_.key_size;
    const float* const query = query_;
    with_rows(p_.key, p_.key.offset(b, p_.kv_head(h), 0), size, [&](auto key_at) {
      for (int k = 0; k < walk.count; ++k) {
        const auto* key = key_at(walk.keys[k]);
        Vec sums{};
        int64_t d = 0;
        _Pragma("GCC unroll 4")
        for (; d + kLanes <= size; d += kLanes) sums += load(query + d) * widen(key + d);
        float product = sum_lanes(sums);
        for (; d < size; ++d) product += query[d] * float(key[d]);
        weights_[k] = product;
      }
    });
    Vec best = splat(-kInf);
    for (int first = 0; first < walk.count; first += kLanes) {
      const int lanes = std::min(kLanes, walk.count - first);
      Vec scores = load(weights_ + first);
      if (p_.softcap) scores = capped(p_, scores);
      if (p_.bias || mode == Mode::kAsWritten) {
        float bias[kLanes] = {};
        uint32_t shown = 0;
        for (int lane = 0; lane < lanes; ++lane) {
          shown |= (walk.words[first + lane] >> (row % kBlock) & 1) << lane;
          if (p_.bias) p_.bias.read(p_.bias.offset(b, h, row) + walk.keys[first + lane] * p_.bias.column_stride, 1, bias + lane);
        }
        scores = masked(p_, mode, scores, load(bias), flags_from_bits(shown));
      }
      scores = flags_from_bits(low_bits(lanes)) ? scores : splat(-kInf);
      store(weights_ + first, scores);
      best = larger(scores, best);
    }
    return max_lanes(best);
  }

  void weigh_values(const KeyWalk& walk, int64_t head) {
    int64_t d = 0;
    for (; d + 8 * kLanes <= p_.value_size; d += 8 * kLanes) weigh_columns<8>(walk, head, d);
    for (; d + 4 * kLanes <= p_.value_size; d += 4 * kLanes) weigh_columns<4>(walk, head, d);
    for (; d + kLanes <= p_.value_size; d += kLanes) weigh_columns<1>(walk, head, d);
    const int64_t left = p_.value_size - d, corner = head + d * p_.value.column_stride;
    std::fill_n(step_total_ + d, left, 0.f);
    for (int k = 0; left && k < walk.count; ++k) {
      const float* value = p_.value.row(corner + walk.keys[k] * p_.value.row_stride, left, spare_);
      for (int64_t i = 0; i < left; ++i) step_total_[d + i] += weights_[k] * value[i];
    }
  }

  template <int Vecs>
  void weigh_columns(const KeyWalk& walk, int64_t head, int64_t first) {
    with_rows(p_.value, head + first * p_.value.column_stride, Vecs * kLanes, [&](auto value_at) {
      Vec sums[Vecs] = {};
      for (int k = 0; k < walk.count; ++k) {
        const auto* value = value_at(walk.keys[k]);
        ATTNPASS_UNROLL
        for (int v = 0; v < Vecs; ++v) sums[v] += weights_[k] * widen(value + v * kLanes);
      }
      ATTNPASS_UNROLL
      for (int v = 0; v < Vecs; ++v) store(step_total_ + first + v * kLanes, sums[v]);
    });
  }

  const Problem& p_;
  Scratch query_, spare_, step_total_, total_;
  float weights_[round_up(kStep, kLanes)] = {};
};

}  // namespace attnpass
