// Fills a plan: packs dense operands into words, and sorts tiles into empty, partial and full.
#pragma once

#include <bit>
#include <optional>
#include <vector>

#include "plan.h"

namespace attnpass {

// Turns `rows` rows into one word per column. `read(row, first, count, spare)` returns a row's 0/1 bytes.
template <class Read>
void pack_words(int64_t rows, int64_t columns, bool rows_alike, Word* words, Read read) {
  constexpr int kSpan = 2048;  // long enough runs for the hardware prefetcher
  uint8_t planes[8][kSpan], spare[kSpan];
  for (int64_t first = 0; first < columns; first += kSpan) {
    const int count = std::min<int64_t>(kSpan, columns - first);
    if (rows_alike) {
      const uint8_t* const flags = read(0, first, count, spare);
      for (int k = 0; k < count; ++k) words[first + k] = flags[k] ? ~Word{0} : 0;
      continue;
    }
    for (auto& plane : planes) std::fill_n(plane, count, 0);
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* __restrict const flags = read(row, first, count, spare);
      const uint8_t bit = 1 << (row % 8);
      uint8_t* plane = planes[row / 8];
      for (int k = 0; k < count; ++k) plane[k] |= flags[k] ? bit : 0;
    }
    static_assert(std::endian::native == std::endian::little);
    uint8_t* bytes = reinterpret_cast<uint8_t*>(words + first);
    for (int k = 0; k < count; ++k) {
      ATTNPASS_UNROLL
      for (int plane = 0; plane < 8; ++plane) bytes[8 * k + plane] = planes[plane][k];
    }
  }
}

inline void pack_table(const Strided& table, int64_t offset, int64_t rows, int64_t columns, Word* words) {
  const int64_t step = table.column_stride;
  pack_words(rows, columns, table.row_stride == 0, words, [&](int64_t row, int64_t first, int count, uint8_t* flags) {
    const uint8_t* from = static_cast<const uint8_t*>(table.data) + offset + row * table.row_stride + first * step;
    for (int k = 0; step != 1 && k < count; ++k) flags[k] = from[k * step];
    return step == 1 ? from : flags;
  });
}

// The largest magnitude's bits, unless an entry is faint.
inline std::optional<uint32_t> reach_if_all_strong(const Strided& bias, int64_t offset, int64_t rows, int64_t columns, float faint_below) {
  if (bias.column_stride != 1) return {};
  if (bias.row_stride == 0 || bias.row_stride == columns) columns *= bias.row_stride ? rows : 1, rows = 1;
  if (columns < kLanes) return {};
  UintVec reach{};
  Flags faint{};
  with_element_type(bias.dtype, [&]<class Element>(Element) {
    for (int64_t row = 0; row < rows && !any(faint); ++row) {
      const Element* const from = static_cast<const Element*>(bias.data) + offset + row * bias.row_stride;
      auto take = [&](int64_t k) {
        const Vec x = widen(from + k);
        const UintVec magnitude = (UintVec)x & 0x7fffffffu;
        faint |= x < faint_below, reach = magnitude > reach ? magnitude : reach;
      };
      take(columns - kLanes);
      for (int64_t first = 0; first < columns && !any(faint); first += 1024) {
        each_vector(std::min<int64_t>(1024, (columns - first) / kLanes * kLanes), [&](int64_t k) { take(first + k); });
      }
    }
  });
  if (any(faint)) return {};
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, uint32_t{reach[lane]});
  return largest;
}

// Entries below `faint_below` count as faint. If there are none, the words are not read, and may stay unwritten.
// Works on bit patterns, whose reductions vectorise.
inline BiasSummary pack_bias(const Strided& bias, int64_t offset, int64_t rows, int64_t columns, float faint_below,
                             Word* words) {
  const std::optional<uint32_t> plain = reach_if_all_strong(bias, offset, rows, columns, faint_below);
  uint32_t lowest = 0, highest = ~0u, reach = plain.value_or(0);
  pack_words(rows, plain ? 0 : columns, bias.row_stride == 0, words, [&](int64_t row, int64_t first, int count, uint8_t* flags) {
    float spare[2048];
    const float* __restrict values = bias.row(offset + row * bias.row_stride + first * bias.column_stride, count, spare);
    uint32_t low = lowest, high = highest, far = reach;
    for (int k = 0; k < count; ++k) {
      const uint32_t bits = std::bit_cast<uint32_t>(values[k]), faint = -uint32_t(values[k] < faint_below);
      low = std::max(low, bits & faint);
      high = std::min(high, bits | ~faint);
      far = std::max(far, bits & ~faint & 0x7fffffffu);
      flags[k] = ~faint & 1;
    }
    lowest = low, highest = high, reach = far;
    return flags;
  });
  const float strong_reach = std::bit_cast<float>(std::min(reach, std::bit_cast<uint32_t>(kInf)));
  if (!lowest) return {kInf, -kInf, strong_reach, 0.f};
  return {std::bit_cast<float>(lowest), std::bit_cast<float>(highest), strong_reach, 0.f};
}

// Classifies tiles from the ranges of the compared values, and evaluates only those that ranges leave open.
class TileSorter {
 public:
  explicit TileSorter(Plan plan)
      : plan_(plan), tiles_(ceil_div(plan.header().keys, kBlock)), rows_(plan.header().instructions) {}

  void sort(int64_t b, int64_t h, int64_t block, uint8_t* states) {
    if (b != b_ || h != h_) measure_columns(b, h);
    for (const Instruction& step : plan_) {
      if (!step.compares()) continue;
      rows_[&step - plan_.begin()] = Range::of(plan_.values(step.first, b, h) + block * kBlock, plan_.rows_in(block));
    }
    has_faint_ = plan_.summary(b, h, block).has_faint();
    sort_span(block, 1, 0, tiles_, states);
  }

 private:
  // Key ranges form a binary tree over the tiles: node n has children 2n and 2n + 1.
  Range& columns(const Instruction& step, int64_t node) { return columns_[node * rows_.size() + (&step - plan_.begin())]; }

  void measure_columns(int64_t b, int64_t h) {
    b_ = b, h_ = h;
    columns_.resize(4 * tiles_ * rows_.size());
    for (const Instruction& step : plan_) {
      if (step.compares()) measure(step, 1, 0, tiles_);
    }
  }

  Range measure(const Instruction& step, int64_t node, int64_t first, int64_t last) {
    const int64_t middle = (first + last) / 2;
    return columns(step, node) =
               last - first == 1 ? Range::of(plan_.values(step.second, b_, h_) + first * kBlock, keys_in(first))
                                 : measure(step, 2 * node, first, middle).with(measure(step, 2 * node + 1, middle, last));
  }

  int keys_in(int64_t tile) const { return std::min<int64_t>(kBlock, plan_.header().keys - tile * kBlock); }

  void sort_span(int64_t block, int64_t node, int64_t first, int64_t last, uint8_t* states) {
    const Tile state = by_ranges(node);
    if (state != kPartial) {
      std::fill(states + first, states + last, state);
    } else if (last - first == 1) {
      states[first] = by_words(block, first);
    } else {
      sort_span(block, 2 * node, first, (first + last) / 2, states);
      sort_span(block, 2 * node + 1, (first + last) / 2, last, states);
    }
  }

  // Three-valued logic, in which kPartial means "not known".
  Tile by_ranges(int64_t node) {
    Tile stack[kMaxDepth] = {kFull};
    int depth = 0;
    for (const Instruction& step : plan_) {
      if (step.opcode == kNot) {
        stack[depth - 1] = Tile(kFull - stack[depth - 1]);
      } else if (step.opcode == kAnd || step.opcode == kOr) {
        --depth;
        const auto [low, high] = std::minmax({stack[depth - 1], stack[depth]});
        stack[depth - 1] = step.opcode == kAnd ? low : high;
      } else if (step.opcode == kTable) {
        stack[depth++] = kPartial;
      } else {
        stack[depth++] = compare_ranges(step.opcode, rows_[&step - plan_.begin()], columns(step, node));
      }
    }
    return has_faint_ ? std::min(stack[0], kPartial) : stack[0];
  }

  Tile by_words(int64_t block, int64_t tile) const {
    Word words[kBlock], any = 0, all = ~Word{0};
    const int count = keys_in(tile);
    plan_.visible(b_, h_, block, tile * kBlock, count, words);
    for (int k = 0; k < count; ++k) any |= words[k], all &= words[k];
    const Word rows = low_bits(plan_.rows_in(block));
    return !(any & rows) ? kEmpty : (all & rows) == rows ? kFull : kPartial;
  }

  Plan plan_;
  int64_t tiles_, b_ = -1, h_ = -1;
  bool has_faint_ = false;
  std::vector<Range> rows_, columns_;
};

}  // namespace attnpass
