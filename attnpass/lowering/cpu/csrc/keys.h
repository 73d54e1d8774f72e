// Walks the keys that some queries of a block see, a step at a time. Holes in a mask cost nothing.
#pragma once

#include <bit>

#include "product.h"
#include "scores.h"

namespace attnpass {

// Keys per step. A panel's scores for one step should fit the first-level cache.
constexpr int kStep = kPanel <= 16 ? 192 : 96;

// One of `count` shares of the keys. Runs are dealt in turn, so that a mask leaves each about as many.
struct KeyShare {
  static constexpr int kRun = 3 * kBlock;
  int64_t index = 0, count = 1;

  bool has(int64_t key) const { return count == 1 || key / kRun % count == index; }
};

// The last tile that a thread evaluated. A short sequence has but one, which all heads may share.
struct LastTile {
  const uint8_t* state = nullptr;  // in the plan, where each distinct tile has its own
  Mode mode;
  Word words[kBlock];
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
      const int count = std::min<int64_t>(kBlock, p_.keys - tile * kBlock);
      if (tiles[tile] == kFull) return low_bits(count);
      Word words[kBlock], keys = 0;
      p_.plan.visible(b, h, block, tile * kBlock, count, words);
      for (int k = 0; k < count; ++k) keys |= Word{words[k] != 0} << k;
      return keys;
    };
    return extent_ = {first * kBlock + std::countr_zero(seen_in(first)), last * kBlock + int64_t(std::bit_width(seen_in(last)))};
  }

 private:
  const Problem& p_;
  const uint8_t* tiles_ = nullptr;
  Extent extent_{};
};

class KeyWalk {
 public:
  // `rows` has a bit for each query of the block that is wanted.
  KeyWalk(const Problem& p, Mode mode, int64_t b, int64_t h, int64_t block, Word rows, LastTile& last,
          KeyShare share = {}, int step = kStep)
      : p_(p), mode_(mode), b_(b), h_(h), block_(block), rows_(rows), share_(share), step_(step), last_(last),
        tiles_(p.plan ? p.plan.tiles(b, h, block) : nullptr) {}

  // Gathers the next step's keys; false once there are none.
  bool next() {
    if (std::exchange(repeats_, false)) return true;
    int taken = 0;
    bool is_full = true;
    while (taken < step_ && (position_ < tile_keys_ || open_next_tile())) {
      int position = position_;
      if (tile_is_full_) {
        const int run = std::min(tile_keys_ - position, step_ - taken), first = tile_start_ + position;
        for (int k = 0; k < run; ++k) keys[taken + k] = first + k, words[taken + k] = ~Word{0};
        taken += run, position_ += run;
        continue;
      }
      is_full = false;
      for (; position < tile_keys_ && taken < step_; ++position) {
        keys[taken] = tile_start_ + position;
        words[taken] = last_.words[position];
        taken += mode_ == Mode::kAsWritten || (last_.words[position] & rows_);
      }
      position_ = position;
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
  int64_t upcoming() { return position_ < tile_keys_ || open_next_tile() ? tile_start_ + position_ : p_.keys; }

  bool adjacent() const { return keys[count - 1] - keys[0] == count - 1; }

  int count = 0;
  bool is_repeated = false;
  bool all_full = false;  // every query sees every key of the step
  int32_t keys[kStep + kLanes];
  Word words[kStep + kLanes];

 private:
  bool open_next_tile() {
    Tile state;
    do {
      tile_start_ += kBlock;
      if (tile_start_ >= p_.keys) return false;
      state = tiles_ ? Tile(tiles_[tile_start_ / kBlock]) : kFull;
    } while ((state == kEmpty && mode_ == Mode::kVisible) || !share_.has(tile_start_));
    position_ = 0;
    tile_keys_ = std::min<int64_t>(kBlock, p_.keys - tile_start_);
    tile_is_full_ = state == kFull;
    if (tile_is_full_ || (last_.state == tiles_ + tile_start_ / kBlock && last_.mode == mode_)) return true;
    last_.state = tiles_ + tile_start_ / kBlock, last_.mode = mode_;
    if (mode_ == Mode::kVisible) {
      p_.plan.visible(b_, h_, block_, tile_start_, tile_keys_, last_.words);
    } else {
      p_.plan.kept(b_, h_, block_, tile_start_, tile_keys_, last_.words);
    }
    return true;
  }

  const Problem& p_;
  Mode mode_;
  int64_t b_, h_, block_;
  Word rows_;
  KeyShare share_;
  int step_;
  LastTile& last_;
  const uint8_t* tiles_;
  int64_t tile_start_ = -kBlock;
  int position_ = 0, tile_keys_ = 0, steps_ = 0;
  bool tile_is_full_ = false, repeats_ = false;
};

}  // namespace attnpass
