// What forward and backward share: a block of queries laid across the vector lanes, and its scores.
//
// Scores are held transposed, a row per key, so K and V are read by broadcast and the softmax needs no
// reduction across lanes. With few keys only the scores lie so: the operands stay in rows, and are not transposed.
#pragma once

#include "dots.h"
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
      : p_(p), paired_(paired), in_rows_(p.has_few_keys()), key_words_(p.key_size >> paired),
        queries_(kBlock * round_up(p.key_size, kLanes)), scores_((kStep + kLanes) * kPanel), bias_(kStep * kPanel),
        spare_(kPanel * std::max<int64_t>({p.key_size, p.value_size, kStep})),
        joined_(paired ? kStep * std::max(p.key_size, p.value_size) : 0),
        keys_(in_words(p.key), in_rows_ ? 1 : p.keys, key_words_),
        values_(in_words(p.value), in_rows_ ? 1 : p.keys, p.value_size >> paired),
        key_rows_(p.key, p.key_size, to_next_head(p.key), in_rows_ ? p.queries : 0),
        value_rows_(p.value, p.value_size, to_next_head(p.value), in_rows_ ? p.queries : 0) {
    if (in_rows_) std::fill_n(+scores_, (p.keys + kLanes) * kPanel, 0.f);  // for the lanes without a query
  }

  // With few keys there is no time to wait for memory, so the rows of the next task are fetched during this one.
  static int64_t to_next_head(const Strided& rows) { return rows.head_stride ? rows.head_stride : rows.batch_stride; }
  int64_t to_next_rows(const Strided& rows) const {
    return p_.heads == 1 && p_.blocks() > 1 ? kBlock * rows.row_stride : to_next_head(rows);
  }

  // Calls body<V>() with the number of a panel's vectors that need work. A product in panels reads them all.
  template <class Body>
  ATTNPASS_INLINE void with_vectors(int panel, Body body) const {
    if (in_rows_ && rows_in(panel) <= kLanes) return body.template operator()<1>();
    if (in_rows_ && rows_in(panel) <= 2 * kLanes) return body.template operator()<2>();
    body.template operator()<kPanelVecs>();
  }

  bool paired() const { return paired_; }
  Strided in_words(const Strided& rows) const { return paired() ? rows.as_pairs() : rows; }

  void start(int64_t b, int64_t h, int64_t block, int rows) {
    b_ = b, h_ = h, block_ = block, first_row_ = block * kBlock;
    rows_ = rows;
    panels_ = ceil_div(rows_, kPanel);
    all_zero_bias_ = p_.summary(b, h, block).strong_reach == 0.f;
    const int64_t kv_head = p_.kv_head(h);
    if (in_rows_) {
      key_rows_.turn_to(b, kv_head), value_rows_.turn_to(b, kv_head);
    } else {
      keys_.turn_to(b, kv_head), values_.turn_to(b, kv_head);
    }
    read_operand(p_.query, p_.key_size, paired() ? 1.f : p_.scale, queries_);
  }

  KeyWalk walk(Mode mode, KeyShare share = {}) { return {p_, mode, b_, h_, block_, low_bits(rows_), last_tile_, share}; }

  // The block's rows of `from`, in the layout that `products` takes.
  void read_operand(const Strided& from, int64_t size, float factor, float* to) {
    if (!in_rows_) return lay_across_lanes(in_words(from), size >> paired(), factor, to);
    const int64_t width = round_up(size, kLanes);
    from.read_rows(from.offset(b_, h_, first_row_), rows_, size, to, width, factor, to_next_rows(from));
    std::fill(to + rows_ * width, to + round_up(rows_, 4) * width, 0.f);
  }

  // A step's rows of K or V: `packed`, or else read from `rows`.
  struct Step {
    const float* packed;
    const HeadRows& rows;
  };
  Step step_of(const KeyWalk& walk, PackedRows& packed, HeadRows& rows) const {
    if (in_rows_) rows.take(walk);
    return {in_rows_ ? nullptr : packed.of(walk), rows};
  }

  // to[key][row] = factor * the key's row . the operand's row, for one panel. Only pairs take a factor.
  void products(const Step& step, Span span, int panel, float* operand, int64_t size, float factor, float* to) const {
    if (in_rows_) {
      const int64_t width = round_up(size, kLanes);
      return step.rows.visit(span.first, span.count, [&](auto visited) {
        dot_products<ByKey<kPanel>>(panel_of(operand, width, panel).data, rows_in(panel), width, visited, to);
      });
    }
    const int64_t words = size >> paired();
    const Scalars rows{step.packed + span.first * words, words, 1};
    if (!paired()) return multiply(rows, panel_of(operand, words, panel), {to}, span.count, words);
    multiply_pairs(p_.matrix_unit, rows, panel_of(operand, words, panel), {to}, span.count, words, factor);
  }

  // Pairs of keys for `weighted_sums`. The matrix unit reads a row for each feature, which the buffer's second half gets.
  void join_keys(const Step& step, int count, int64_t size) {
    if (!paired()) return;
    Pairs::join_rows(step.packed, count, size, joined_);
    if (p_.matrix_unit) transpose(joined_, size, joined_ + kStep / 2 * size, kStep / 2, ceil_div(count, 2), size);
  }

  // totals = carry * totals + weights x the step's rows, for one panel. With few keys, one step is all there is.
  template <int64_t kStride>
  void weighted_sums(const Step& step, Span span, int panel, float* weights, int64_t size, const float* carry, float* totals) {
    summed_ |= 1 << panel;
    if (paired()) {
      Pairs::round_rows(weights, kStride, span.count, kPanel, scores_);
      const Scalars columns = p_.matrix_unit ? Scalars{joined_ + (kStep / 2 * size + span.first / 2), kStep / 2, 1}
                                             : Scalars{joined_ + span.first / 2 * size, 1, size};
      return multiply_add_pairs(p_.matrix_unit, columns, {scores_}, panel_of(totals, size, panel), size, ceil_div(span.count, 2), carry);
    }
    if (!in_rows_) {
      const Scalars columns{step.packed + span.first * size, 1, size};
      return multiply_add(columns, {weights, kStride}, panel_of(totals, size, panel), size, span.count, carry);
    }
    const int64_t width = round_up(size, kLanes);
    step.rows.visit(span.first, span.count, [&](auto visited) {
      add_weighted<ByKey<kStride>>(weights, rows_in(panel), width, visited, nullptr, panel_of(totals, width, panel).data);
    });
  }

  void clear_sums(float* totals, int64_t size) {
    summed_ = 0;
    if (!in_rows_) std::fill_n(totals, panels_ * kPanel * size, 0.f);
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

  // The inverse, with a factor for each of the block's rows. With `finds_nan`, returns the rows that hold one.
  Word write_rows(float* panels, int64_t size, const Strided& to, const float* factors, bool finds_nan = false) {
    Word with_nan = 0;
    if (in_rows_) {
      const int64_t width = round_up(size, kLanes);
      for (int panel = 0; panel < panels_; ++panel) {
        if (!(summed_ >> panel & 1)) std::fill_n(panel_of(panels, width, panel).data, kPanel * width, 0.f);
      }
      to.write_rows(to.offset(b_, h_, first_row_), rows_, size, panels, width, factors, to_next_rows(to));
      if (!finds_nan || !has_nan(panels, rows_ * width)) return 0;
      for (int row = 0; row < rows_; ++row) with_nan |= Word(has_nan(panels + row * width, width)) << row;
      return with_nan;
    }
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
        for (int lane = 0; finds_nan && lane < kLanes; ++lane) with_nan |= Word(found[lane] != 0) << (panel * kPanel + first + lane);
      }
      const int64_t corner = to.offset(b_, h_, first_row_ + panel * kPanel);
      if (to.dtype == Dtype::kFloat32) {
        transpose(from.data, kPanel, to.floats(corner), to.row_stride, size, rows_in(panel));
        continue;
      }
      transpose(from.data, kPanel, spare_, size, size, rows_in(panel));
      to.write_rows(corner, rows_in(panel), size, spare_, size, kOnes.data());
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
  void raw_scores(const Step& keys, Span span, int panel) {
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

  ATTNPASS_INLINE Vec dropout_factor(const Dropout& dropout, int32_t key, int panel, int v) const {
    return dropout.factor(lane_numbers() + uint32_t(first_row_ + panel * kPanel + v * kLanes), UintVec{} + uint32_t(key));
  }

  const Problem& p_;
  const bool paired_, in_rows_;
  const int64_t key_words_;
  Scratch queries_, scores_, bias_, spare_, joined_;
  PackedRows keys_, values_;
  HeadRows key_rows_, value_rows_;
  int64_t b_ = 0, h_ = 0, block_ = 0, first_row_ = 0;
  int rows_ = 0, panels_ = 0;

 private:
  void transpose_rows(const Strided& from, int64_t offset, int rows, int64_t size, float* to) {
    if (from.has_float_rows()) return transpose(from.floats(offset), from.row_stride, to, kPanel, rows, size);
    from.read_rows(offset, rows, size, spare_, size);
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

  LastTile last_tile_;
  bool all_zero_bias_ = false;
  int summed_ = 0;  // a bit for each panel that had a key
};

}  // namespace attnpass
