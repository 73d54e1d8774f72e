// What forward and backward share: a block of queries laid across the vector lanes, and its scores.
//
// Scores are held transposed, a row per key, so K and V are read by broadcast and the softmax needs no
// reduction across lanes.
#pragma once

#include <optional>

#include "groups.h"
#include "joined.h"
#include "packed.h"
#include "product.h"
#include "transpose.h"
#include "upcoming.h"

namespace attnpass {

constexpr int kPanels = kBlock / kPanel;

// The keys of the current step that one panel of queries visits.
struct Span {
  int first, count;
  bool hides;  // some query of the panel does not see some of them
};

class QueryBlock {
 protected:
  // With `paired`, Q, K and V stay in bfloat16 and are multiplied as Pairs.
  QueryBlock(const Problem& p, bool paired, bool is_backward, Upcoming& ahead)
      : p_(p),
        paired_(paired),
        ahead_(ahead),
        queries_(kBlock * p.key_size),
        scores_(kStep * kPanel),
        bias_(kStep * kPanel),
        spare_(kPanel * std::max<int64_t>({p.key_size, p.value_size, kStep})),
        keys_(p, in_words(p.key), p.key_size >> paired, !paired && is_backward),
        values_(p, in_words(p.value), p.value_size >> paired, !paired && !is_backward) {
    if (paired) joined_.emplace(p, is_backward ? p.key_size : p.value_size);
  }

  bool paired() const { return paired_; }
  Strided in_words(const Strided& rows) const { return paired() ? rows.as_pairs() : rows; }

  void start(const Rows& rows, const Rows& next) {
    b_ = rows.b, h_ = rows.first_head, block_ = rows.block(), first_row_ = rows.first_query;
    rows_ = rows.queries, summed_ = 0;
    panels_ = ceil_div(rows_, kPanel);
    all_zero_bias_ = p_.summary(b_, h_, block_).strong_reach == 0.f;
    keys_.turn_to(b_, p_.kv_head(h_)), values_.turn_to(b_, p_.kv_head(h_));
    read_operand(p_.query, p_.key_size, paired() ? 1.f : p_.scale, queries_);
    ahead_.after_block(rows, next);
  }

  KeyWalk walk(Mode mode, KeyShare share = {}) { return {p_, mode, b_, h_, block_, low_bits(rows_), recent_tiles_, share}; }

  // The block's rows of `from`, in the layout that `products` takes.
  void read_operand(const Strided& from, int64_t size, float factor, float* to) {
    lay_across_lanes(in_words(from), size >> paired(), factor, to);
  }

  // to[key][row] = factor * the key's row of `step` . the operand's row, for one panel. Only pairs take a factor.
  void products(Scalars step, Span span, int panel, float* operand, int64_t size, float factor, float* to) const {
    const int64_t words = size >> paired();
    const Scalars rows = step.from(span.first);
    if (!paired()) return multiply(rows, panel_of(operand, words, panel), {to}, span.count, words, ahead_);
    multiply_pairs(p_.matrix_unit, rows, panel_of(operand, words, panel), {to}, span.count, words, ahead_, factor);
  }

  // The rows that `weighted_sums` takes. Pairs are held in joined_ instead.
  Scalars summed_rows(PackedRows& rows, const KeyWalk& walk) {
    if (!paired()) return rows.of(walk);
    joined_->turn_to(b_ * p_.kv_heads + p_.kv_head(h_), walk, [&] { return rows.of(walk); });
    return {};
  }

  // totals = carry * totals + weights x the step's rows, for one panel. With pairs, the weights must be pairs too.
  void weighted_sums(Scalars step, Span span, int panel, Panel weights, int64_t size, const float* carry, float* totals) {
    const Panel to = panel_of(totals, size, panel);
    const bool adds = std::exchange(summed_, summed_ | 1 << panel) >> panel & 1;
    if (!paired()) {
      const Scalars columns = step.from(span.first).transposed();
      return adds ? multiply_add(columns, weights, to, size, span.count, ahead_, carry)
                  : multiply(columns, weights, to, size, span.count, ahead_);
    }
    const Scalars columns = joined_->columns(span.first);
    if (!adds) return multiply_pairs(p_.matrix_unit, columns, weights, to, size, ceil_div(span.count, 2), ahead_, 1.f);
    multiply_add_pairs(p_.matrix_unit, columns, weights, to, size, ceil_div(span.count, 2), ahead_, carry);
  }

  int rows_in(int panel) const { return std::min(kPanel, rows_ - panel * kPanel); }
  static Panel panel_of(float* panels, int64_t size, int panel) { return {panels + panel * size * kPanel}; }

  // Copies the block's rows of `from` into panels of [size][kPanel].
  void lay_across_lanes(const Strided& from, int64_t size, float factor, float* panels) {
    for (int panel = 0; panel < panels_; ++panel) {
      float* to = panel_of(panels, size, panel).data;
      if (rows_in(panel) < kPanel) std::fill_n(to, size * kPanel, 0.f);
      transpose_rows(from, from.offset(b_, h_, first_row_ + panel * kPanel), rows_in(panel), size, to, factor);
    }
  }

  // Writes the totals as the block's rows of `to`, each with its factor.
  void write_rows(float* totals, int64_t size, const Strided& to, const float* factors) {
    const bool is_float = to.dtype == Dtype::kFloat32;
    for (int panel = 0; panel < panels_; ++panel, factors += kPanel) {
      float* const from = panel_of(totals, size, panel).data;
      if (!(summed_ >> panel & 1)) std::fill_n(from, size * kPanel, 0.f);
      const int64_t corner = to.offset(b_, h_, first_row_ + panel * kPanel);
      transpose<InOrder::kWrites>(from, kPanel, is_float ? to.floats(corner) : spare_, is_float ? to.row_stride : size, size,
                                  rows_in(panel), [factors](int64_t row) { return factors[row]; });
      if (!is_float) to.write_rows(corner, rows_in(panel), size, spare_, size);
    }
  }

  Span span_of(const KeyWalk& walk, Mode mode, int panel) const {
    if (mode == Mode::kAsWritten) return {0, walk.count, true};
    if (walk.all_full) return {0, walk.count, false};
    const Word rows = low_bits(rows_in(panel)) << (panel * kPanel);
    int first = 0, last = walk.count;
    while (first < last && !(walk.words[first] & rows)) ++first;
    while (first < last && !(walk.words[last - 1] & rows)) --last;
    if (paired() && first < last) first -= first % 2;
    Word all = rows;
    for (int k = first; k < last; ++k) all &= walk.words[k];
    return {first, last - first, all != rows};
  }

  // Leaves the scaled and capped products in scores_.
  void raw_scores(Scalars keys, Span span, int panel) {
    products(keys, span, panel, queries_, p_.key_size, p_.scale, scores_);
    if (!p_.softcap) return;
    for (int i = 0; i < span.count * kPanel; i += kLanes) store(scores_ + i, capped(p_, load(scores_ + i)));
  }

  // Reads the word's bits for one vector of queries. Broadcasting from memory is cheaper than from a register.
  static ATTNPASS_INLINE Flags shown(const Word& word, int panel, int v) {
    const int row = panel * kPanel + v * kLanes;
    uint32_t half;
    std::memcpy(&half, reinterpret_cast<const char*>(&word) + row / 32 * 4, 4);
    return flags_from_bits(half, row % 32);
  }

  void mask_scores(const KeyWalk& walk, Mode mode, Span span, int panel) {
    const bool biased = p_.bias && (mode == Mode::kAsWritten || !all_zero_bias_);
    if (!biased && !span.hides) return;
    if (biased) gather_bias(walk, span, panel);
    float* const scores = scores_;
    const float* const bias = bias_;
    auto each = [&](auto change) {
      const Word* const words = walk.words + span.first;
      for (int k = 0; k < span.count; ++k) {
        ATTNPASS_UNROLL
        for (int v = 0; v < kPanelVecs; ++v) {
          const int i = k * kPanel + v * kLanes;
          store(scores + i, change(load(scores + i), i, shown(words[k], panel, v)));
        }
      }
    };
    if (mode == Mode::kAsWritten) {
      each([&](Vec s, int i, Flags on) { return masked(p_, Mode::kAsWritten, s, biased ? load(bias + i) : Vec{}, on); });
    } else if (biased) {
      each([&](Vec s, int i, Flags on) { return masked(p_, Mode::kVisible, s, load(bias + i), on); });
    } else {
      each([](Vec s, int, Flags on) { return on ? s : splat(-kInf); });
    }
  }

  DropoutLanes dropout_in(int panel, int v) const {
    const Dropout dropout(p_, b_, h_);
    return {p_, lane_numbers() + uint32_t(dropout.row_seed + first_row_ + panel * kPanel + v * kLanes), UintVec{} + dropout.key_seed};
  }

  const Problem& p_;
  const bool paired_;
  Upcoming& ahead_;
  Scratch queries_, scores_, bias_, spare_;
  PackedRows keys_, values_;
  std::optional<JoinedRows> joined_;
  int64_t b_ = 0, h_ = 0, block_ = 0, first_row_ = 0;
  int rows_ = 0, panels_ = 0;

 private:
  void transpose_rows(const Strided& from, int64_t offset, int rows, int64_t size, float* to, float factor = 1.f) {
    if (from.has_float_rows()) return transpose(from.floats(offset), from.row_stride, to, kPanel, rows, size, factor);
    from.read_rows(offset, rows, size, spare_, size, size);
    transpose(spare_, size, to, kPanel, rows, size, factor);
  }

  void gather_bias(const KeyWalk& walk, Span span, int panel) {
    const int rows = rows_in(panel);
    const int32_t* keys = walk.keys + span.first;
    const int64_t corner = p_.bias.offset(b_, h_, first_row_ + panel * kPanel);
    if (rows < kPanel) std::fill_n(+bias_, span.count * kPanel, 0.f);
    if (p_.bias.row_stride > 1 && walk.adjacent()) {
      return transpose_rows(p_.bias, corner + keys[0] * p_.bias.column_stride, rows, span.count, bias_);
    }
    Strided by_key = p_.bias;
    by_key.column_stride = p_.bias.row_stride;
    for (int k = 0; k < span.count; ++k) {
      float* to = bias_ + k * kPanel;
      const bool same_for_all_rows = p_.bias.row_stride == 0;
      by_key.read(corner + keys[k] * p_.bias.column_stride, same_for_all_rows ? 1 : rows, to);
      if (same_for_all_rows) std::fill_n(to, kPanel, to[0]);
    }
  }

  RecentTiles recent_tiles_;
  unsigned summed_ = 0;  // a bit for each panel whose totals hold something
  bool all_zero_bias_ = false;
};

}  // namespace attnpass
