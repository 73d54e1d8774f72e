// Walks the keys that some queries of a block see, a step at a time. Holes in a mask cost nothing.
#pragma once

#include <bit>

#include "product.h"
#include "scores.h"

namespace attnpass {

// Keys per step. A panel's scores for one step should fit the first-level cache.
constexpr int kStep = 192;

// One of `count` shares of the keys. Runs are dealt in turn, so that a mask leaves each about as many.
struct KeyShare {
  static constexpr int kRun = 3 * kBlock;
  int64_t index = 0, count = 1;

  bool has(int64_t key) const { return count == 1 || key / kRun % count == index; }
};

// The last tiles that a thread evaluated. A short sequence has few, and a cache one at each end, which all heads may share.
class RecentTiles {
 public:
  struct Entry {
    const uint8_t* state = nullptr;  // in the plan, where each distinct tile has its own
    Mode mode;
    Word rows;
    Word keys;  // a bit for each key that one of those rows visits
    Word words[kBlock];
  };

  const Entry& of(const Problem& p, Mode mode, int64_t b, int64_t h, int64_t block, int64_t tile, Word rows) {
    const uint8_t* const state = p.plan.tiles(b, h, block) + tile;
    Entry& entry = entries_[(2 * block + tile) % std::size(entries_)];
    const bool is_known = entry.state == state && entry.mode == mode;
    if (is_known && entry.rows == rows) return entry;
    const int count = std::min<int64_t>(kBlock, p.keys - tile * kBlock);
    if (!is_known && mode == Mode::kVisible) p.plan.visible(b, h, block, tile * kBlock, count, entry.words);
    if (!is_known && mode == Mode::kAsWritten) p.plan.kept(b, h, block, tile * kBlock, count, entry.words);
    Word keys = mode == Mode::kAsWritten ? low_bits(count) : 0;
    for (int64_t k = 0; k < count; ++k) keys |= Word{(entry.words[k] & rows) != 0} << k;
    entry.state = state, entry.mode = mode, entry.rows = rows, entry.keys = keys;
    return entry;
  }

 private:
  Entry entries_[16];
};

struct Extent {
  int64_t first, end;

  int64_t size() const { return end - first; }
};

// From the first to the last key that a block sees, such as the filled part of a cache. Heads tend to share it.
class KeyExtents {
 public:
  explicit KeyExtents(const Problem& p) : p_(p) {}

  Extent of(int64_t b, int64_t h, int64_t block) {
    if (!p_.plan || p_.keys <= kBlock) return {0, p_.keys};
    const uint8_t* const tiles = p_.plan.tiles(b, h, block);
    if (std::exchange(tiles_, tiles) == tiles) return extent_;
    int64_t first = 0, last = ceil_div(p_.keys, kBlock) - 1;
    while (first <= last && tiles[first] == kEmpty) ++first;
    if (first > last) return extent_ = {};
    while (tiles[last] == kEmpty) --last;
    auto seen_in = [&](int64_t tile) {
      return tiles[tile] == kFull ? low_bits(p_.keys - tile * kBlock) : edges_.of(p_, Mode::kVisible, b, h, block, tile, ~Word{0}).keys;
    };
    return extent_ = {first * kBlock + std::countr_zero(seen_in(first)), last * kBlock + int64_t(std::bit_width(seen_in(last)))};
  }

 private:
  const Problem& p_;
  const uint8_t* tiles_ = nullptr;
  Extent extent_{};
  RecentTiles edges_;
};

class KeyWalk {
 public:
  // `rows` has a bit for each query of the block that is wanted.
  KeyWalk(const Problem& p, Mode mode, int64_t b, int64_t h, int64_t block, Word rows, RecentTiles& recent,
          KeyShare share = {}, int step = kStep)
      : p_(p), mode_(mode), b_(b), h_(h), block_(block), rows_(rows), share_(share), step_(step), recent_(recent),
        tiles_(p.plan ? p.plan.tiles(b, h, block) : nullptr) {}

  // Gathers the next step's keys; false once there are none.
  bool next() {
    if (std::exchange(repeats_, false)) return true;
    int taken = 0;
    bool is_full = true;
    while (taken < step_ && (left_ || open_next_tile())) {
      is_full &= !tile_words_;
      const int position = std::countr_zero(left_), first = tile_start_ + position;
      if (const int run = std::min(std::countr_one(left_ >> position), step_ - taken); run >= 8 || !tile_words_) {
        for (int k = 0; k < run; ++k) keys[taken + k] = first + k;
        tile_words_ ? void(std::copy_n(tile_words_ + position, run, words + taken)) : void(std::fill_n(words + taken, run, ~Word{0}));
        taken += run, left_ &= ~low_bits(position + run);
        continue;
      }
      Word left = left_;
      for (; left && taken < step_; left &= left - 1, ++taken) {
        keys[taken] = tile_start_ + std::countr_zero(left), words[taken] = tile_words_[std::countr_zero(left)];
      }
      left_ = left;
    }
    if (!taken) return false;
    count = taken, all_full = is_full, ++steps_;
    std::fill_n(keys + count, kLanes, keys[count - 1]), std::fill_n(words + count, kLanes, 0);  // whole vectors can be read
    return true;
  }

  // Starts again for another head, if there was one step, which that head would take as well.
  bool repeat(Mode mode, int64_t b, int64_t h, int64_t block, Word rows) {
    if (steps_ != 1 || p_.keys > kBlock || mode != mode_ || rows != rows_) return false;
    const uint8_t* const tiles = tiles_ ? p_.plan.tiles(b, h, block) : nullptr;
    return is_repeated = repeats_ = tiles == tiles_ || (*tiles == kFull && *tiles_ == kFull);
  }

  // Where the next step will start, or the number of keys if this one is the last.
  int64_t upcoming() { return left_ || open_next_tile() ? tile_start_ + std::countr_zero(left_) : p_.keys; }

  bool adjacent() const { return keys[count - 1] - keys[0] == count - 1; }

  int count = 0;
  bool is_repeated = false;
  bool all_full = false;  // every query sees every key of the step
  int32_t keys[kStep + kLanes];
  Word words[kStep + kLanes];

 private:
  bool open_next_tile() {
    while (!left_) {
      tile_start_ += kBlock;
      if (tile_start_ >= p_.keys) return false;
      const Tile state = tiles_ ? Tile(tiles_[tile_start_ / kBlock]) : kFull;
      if ((state == kEmpty && mode_ == Mode::kVisible) || !share_.has(tile_start_)) continue;
      const auto* const tile = state == kFull ? nullptr : &recent_.of(p_, mode_, b_, h_, block_, tile_start_ / kBlock, rows_);
      left_ = tile ? tile->keys : low_bits(p_.keys - tile_start_), tile_words_ = tile ? tile->words : nullptr;
    }
    return true;
  }

  const Problem& p_;
  Mode mode_;
  int64_t b_, h_, block_;
  Word rows_;
  KeyShare share_;
  int step_;
  RecentTiles& recent_;
  const uint8_t* tiles_;
  int64_t tile_start_ = -kBlock;
  Word left_ = 0;                     // the tile's keys that no step has taken
  const Word* tile_words_ = nullptr;  // none for a full tile
  int steps_ = 0;
  bool repeats_ = false;
};

}  // namespace attnpass
