// The plan: one int64 buffer that says which keys each block of queries sees.
//
// It holds the mask as a postfix program, a private copy of the program's operands, and the state of
// every tile. The unit of a mask is a word: one key's visibility to the 64 queries of a block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "strided.h"

namespace attnpass {

using Word = uint64_t;
constexpr int kBlock = 64;  // queries in a block, and keys in a tile
constexpr int kMaxDepth = 32;
// A bias below this is faint: its keys are skipped wherever their weight provably underflows.
constexpr float kFaint = -1000.f;

// The same numbers as Opcode in masks/program.py.
enum Opcode : int64_t { kAnd, kOr, kNot, kRowAtLeast, kRowAtMost, kRowEquals, kTable };
enum Tile : uint8_t { kEmpty, kPartial, kFull };

// Where a [batches, heads, rows, columns] array of int64 lies in the buffer. A size of 1 broadcasts.
struct Array {
  int64_t offset = 0, batches = 0, heads = 0, rows = 0, columns = 0;

  int64_t size() const { return batches * heads * rows * columns; }
  int64_t at(int64_t b, int64_t h, int64_t row = 0) const {
    return offset + (((batches > 1 ? b : 0) * heads + (heads > 1 ? h : 0)) * rows + (rows > 1 ? row : 0)) * columns;
  }
};

struct Instruction {
  int64_t opcode, keys_per_column;
  Array first, second;  // a comparison's query and key values, or a table's words

  bool compares() const { return opcode >= kRowAtLeast && opcode <= kRowEquals; }
};

// What the bias holds for one block of queries.
struct BiasSummary {
  float faint_min, faint_max;  // +inf and -inf if nothing is faint
  float strong_reach;          // the largest magnitude among the other entries
  float unused;

  bool has_faint() const { return faint_min != kInf; }
};

struct Header {
  int64_t queries, keys, instructions;
  Array tiles;    // one Tile per byte
  Array strong;   // words: the bias is not faint
  Array summary;  // one BiasSummary per row
};

struct Range {
  int64_t low, high;

  static Range of(const int64_t* values, int64_t count) {
    Range range{values[0], values[0]};
    for (int64_t i = 1; i < count; ++i) range = range.with({values[i], values[i]});
    return range;
  }
  Range with(Range other) const { return {std::min(low, other.low), std::max(high, other.high)}; }
};

// What a comparison gives for every pair of values in two ranges; kPartial if they do not decide it.
inline Tile compare_ranges(int64_t opcode, Range row, Range column) {
  if (opcode == kRowAtLeast) return row.low >= column.high ? kFull : row.high < column.low ? kEmpty : kPartial;
  if (opcode == kRowAtMost) return compare_ranges(kRowAtLeast, column, row);
  if (row.high < column.low || column.high < row.low) return kEmpty;
  return row.low == row.high && column.low == column.high ? kFull : kPartial;
}

constexpr Word low_bits(int64_t count) { return count >= 64 ? ~Word{0} : (Word{1} << count) - 1; }

class Plan {
 public:
  Plan() = default;
  explicit Plan(const int64_t* buffer) : buffer_(buffer) {}

  explicit operator bool() const { return buffer_ != nullptr; }
  const Header& header() const { return *reinterpret_cast<const Header*>(buffer_); }
  const Instruction* begin() const { return reinterpret_cast<const Instruction*>(&header() + 1); }
  const Instruction* end() const { return begin() + header().instructions; }
  int64_t rows_in(int64_t block) const { return std::min<int64_t>(kBlock, header().queries - block * kBlock); }
  const int64_t* values(const Array& array, int64_t b, int64_t h, int64_t row = 0) const {
    return buffer_ + array.at(b, h, row);
  }

  const uint8_t* tiles(int64_t b, int64_t h, int64_t block) const {
    return reinterpret_cast<const uint8_t*>(values(header().tiles, b, h, block));
  }

  BiasSummary summary(int64_t b, int64_t h, int64_t block) const {
    BiasSummary summary{kInf, -kInf, 0.f, 0.f};
    if (header().summary.size()) std::memcpy(&summary, values(header().summary, b, h, block), sizeof summary);
    return summary;
  }

  bool is_alike_in_all_heads() const { return header().tiles.heads == 1 || hides_nothing(); }

  // There is at most a bias, and none of it is faint.
  bool hides_nothing() const {
    const auto* first = reinterpret_cast<const BiasSummary*>(values(header().summary, 0, 0));
    const auto* last = reinterpret_cast<const BiasSummary*>(values(header().summary, 0, 0) + header().summary.size());
    return !header().instructions && std::all_of(first, last, [](BiasSummary x) { return !x.has_faint(); });
  }

  // The words of one tile by the program alone.
  void kept(int64_t b, int64_t h, int64_t block, int64_t first_key, int count, Word* words) const {
    Word stack[kMaxDepth][kBlock];
    int depth = 0;
    for (const Instruction& step : *this) {
      if (step.opcode == kNot) {
        for (int k = 0; k < count; ++k) stack[depth - 1][k] = ~stack[depth - 1][k];
      } else if (step.opcode == kAnd) {
        --depth;
        for (int k = 0; k < count; ++k) stack[depth - 1][k] &= stack[depth][k];
      } else if (step.opcode == kOr) {
        --depth;
        for (int k = 0; k < count; ++k) stack[depth - 1][k] |= stack[depth][k];
      } else if (step.opcode == kTable) {
        look_up(step.first, step.keys_per_column, b, h, block, first_key, count, stack[depth++]);
      } else {
        compare(step.opcode, values(step.first, b, h) + block * kBlock, rows_in(block),
                values(step.second, b, h) + first_key, count, stack[depth++]);
      }
    }
    for (int k = 0; k < count; ++k) words[k] = depth ? stack[0][k] : ~Word{0};
  }

  // The words of one tile, with faint entries of the bias hidden too.
  void visible(int64_t b, int64_t h, int64_t block, int64_t first_key, int count, Word* words) const {
    kept(b, h, block, first_key, count, words);
    if (!header().strong.size() || !summary(b, h, block).has_faint()) return;
    Word strong[kBlock];
    look_up(header().strong, 1, b, h, block, first_key, count, strong);
    for (int k = 0; k < count; ++k) words[k] &= strong[k];
  }

 private:
  void look_up(const Array& table, int64_t keys_per_column, int64_t b, int64_t h, int64_t block, int64_t first_key,
               int count, Word* words) const {
    const int64_t* row = values(table, b, h, block);
    if (table.columns == 1) {
      std::fill_n(words, count, row[0]);
    } else if (keys_per_column == 1) {
      std::copy_n(row + first_key, count, words);
    } else {
      int64_t column = first_key / keys_per_column, left = keys_per_column - first_key % keys_per_column;
      for (int k = 0; k < count; ++k) {
        words[k] = row[column];
        if (--left == 0) ++column, left = keys_per_column;
      }
    }
  }

  static void compare(int64_t opcode, const int64_t* rows, int64_t row_count, const int64_t* __restrict columns,
                      int count, Word* __restrict words) {
    const Tile decided = compare_ranges(opcode, Range::of(rows, row_count), Range::of(columns, count));
    std::fill_n(words, count, decided == kFull ? ~Word{0} : 0);
    if (decided != kPartial) return;
    auto set_bits = [&](auto holds) {
      for (int64_t i = 0; i < row_count; ++i) {
        const int64_t row = rows[i];
        const Word bit = Word{1} << i;
        for (int k = 0; k < count; ++k) words[k] |= holds(row, columns[k]) ? bit : 0;
      }
    };
    if (opcode == kRowAtLeast) set_bits([](int64_t row, int64_t column) { return row >= column; });
    if (opcode == kRowAtMost) set_bits([](int64_t row, int64_t column) { return row <= column; });
    if (opcode == kRowEquals) set_bits([](int64_t row, int64_t column) { return row == column; });
  }

  const int64_t* buffer_ = nullptr;
};

}  // namespace attnpass
