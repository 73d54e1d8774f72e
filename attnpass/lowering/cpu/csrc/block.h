// What forward and backward share: a block of queries laid across the vector lanes, and its scores.
//
// Scores are held transposed, a row per key, so K and V are read by broadcast and the softmax needs no
// reduction across lanes.
#pragma once

#include "packed.h"
#include "product.h"
#include "transpose.h"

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
  QueryBlock(const Problem& p, bool paired)
      : p_(p), paired_(paired), key_words_(p.key_size >> paired), queries_(kBlock * p.key_size), scores_(kStep * kPanel), bias_(kStep * kPanel),
        spare_(kPanel * std::max<int64_t>({p.key_size, p.value_size, kStep})),
        keys_(in_words(p.key), p.keys, key_words_),
        values_(in_words(p.value), p.keys, p.value_size >> paired) {}

  bool paired() const { return paired_; }
  Strided in_words(const Strided& rows) const { return paired() ? rows.as_pairs() : rows; }

  void start(int64_t b, int64_t h, int64_t block, int rows) {
    b_ = b, h_ = h, block_ = block, first_row_ = block * kBlock;
    rows_ = rows;
    panels_ = ceil_div(rows_, kPanel);
    all_zero_bias_ = p_.summary(b, h, block).strong_reach == 0.f;
    keys_.turn_to(b, p_.kv_head(h));
    values_.turn_to(b, p_.kv_head(h));
    lay_across_lanes(in_words(p_.query), key_words_, paired() ? 1.f : p_.scale, queries_);
  }

  int rows_in(int panel) const { return std::min(kPanel, rows_ - panel * kPanel); }
  static Panel panel_of(float* panels, int64_t size, int panel) { return {panels + panel * size * kPanel}; }

  // Copies the block's rows of `from` into panels of [size][kPanel].
  void lay_across_lanes(const Strided& from, int64_t size, float factor, float* panels) {
    for (int panel = 0; panel < panels_; ++panel) {
      float* to = panel_of(panels, size, panel).data;
      if (rows_in(panel) < kPanel) std::fill_n(to, size * kPanel, 0.f);
      transpose_rows(from, from.offset(b_, h_, first_row_ + panel * kPanel), rows_in(panel), size, to);
      if (factor == 1.f) continue;
      for (int64_t i = 0; i < size * kPanel; i += kLanes) store(to + i, load(to + i) * factor);
    }
  }

  // The inverse, with a factor for each of the block's rows. Returns the rows that hold a NaN.
  Word write_rows(float* panels, int64_t size, const Strided& to, const float* factors) {
    Word with_nan = 0;
    for (int panel = 0; panel < panels_; ++panel) {
      const Panel from = panel_of(panels, size, panel);
      for (int first = 0; first < kPanel; first += kLanes) {
        const Vec factor = load(factors + panel * kPanel + first);
        Flags found{};
        for (int64_t d = 0; d < size; ++d) {
          const Vec x = load(from.row(d) + first) * factor;
          found |= x != x;
          store(from.row(d) + first, x);
        }
        for (int lane = 0; lane < kLanes; ++lane) with_nan |= Word(found[lane] != 0) << (panel * kPanel + first + lane);
      }
      const int64_t corner = to.offset(b_, h_, first_row_ + panel * kPanel);
      if (to.dtype == Dtype::kFloat32) {
        transpose(from.data, kPanel, to.floats(corner), to.row_stride, size, rows_in(panel));
        continue;
      }
      transpose(from.data, kPanel, spare_, size, size, rows_in(panel));
      for (int row = 0; row < rows_in(panel); ++row) to.write(corner + row * to.row_stride, size, spare_ + row * size);
    }
    return with_nan;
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
  void raw_scores(const float* keys, Span span, int panel) {
    const Scalars rows{keys + span.first * key_words_, key_words_, 1};
    const Panel queries = panel_of(queries_, key_words_, panel);
    if (paired()) {
      multiply_pairs(p_.matrix_unit, rows, queries, {scores_}, span.count, key_words_, p_.scale);
    } else {
      multiply(rows, queries, {scores_}, span.count, key_words_);
    }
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

  ATTNPASS_INLINE Vec dropout_factor(const Dropout& dropout, int32_t key, int panel, int v) const {
    return dropout.factor(lane_numbers() + uint32_t(first_row_ + panel * kPanel + v * kLanes), UintVec{} + uint32_t(key));
  }

  const Problem& p_;
  const bool paired_;
  const int64_t key_words_;
  Scratch queries_, scores_, bias_, spare_;
  PackedRows keys_, values_;
  int64_t b_ = 0, h_ = 0, block_ = 0, first_row_ = 0;
  int rows_ = 0, panels_ = 0;

 private:
  void transpose_rows(const Strided& from, int64_t offset, int rows, int64_t size, float* to) {
    if (from.has_float_rows()) return transpose(from.floats(offset), from.row_stride, to, kPanel, rows, size);
    for (int row = 0; row < rows; ++row) from.read(offset + row * from.row_stride, size, spare_ + row * size);
    transpose(spare_, size, to, kPanel, rows, size);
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

  bool all_zero_bias_ = false;
};

}  // namespace attnpass
