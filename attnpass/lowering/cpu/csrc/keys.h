// Walks the keys that some queries of a block see, a step at a time. Holes in a mask cost nothing.
#pragma once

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

class KeyWalk {
 public:
  // `rows` has a bit for each query of the block that is wanted.
  KeyWalk(const Problem& p, Mode mode, int64_t b, int64_t h, int64_t block, Word rows, KeyShare share = {})
      : p_(p), mode_(mode), b_(b), h_(h), block_(block), rows_(rows), share_(share),
        tiles_(p.plan ? p.plan.tiles(b, h, block) : nullptr) {}

  // Gathers the next step's keys; false once there are none.
  bool next() {
    int taken = 0;
    all_full = true;
    while (taken < kStep && (position_ < tile_keys_ || open_next_tile())) {
      int position = position_;
      if (tile_is_full_) {
        const int run = std::min(tile_keys_ - position, kStep - taken), first = tile_start_ + position;
        for (int k = 0; k < run; ++k) keys[taken + k] = first + k, words[taken + k] = ~Word{0};
        taken += run, position_ += run;
        continue;
      }
      all_full = false;
      for (; position < tile_keys_ && taken < kStep; ++position) {
        keys[taken] = tile_start_ + position;
        words[taken] = tile_words_[position];
        taken += mode_ == Mode::kAsWritten || (tile_words_[position] & rows_);
      }
      position_ = position;
    }
    count = taken;
    for (; taken % kLanes; ++taken) keys[taken] = keys[count - 1], words[taken] = 0;  // whole vectors can be read
    return count > 0;
  }

  bool adjacent() const { return keys[count - 1] - keys[0] == count - 1; }

  int count = 0;
  bool all_full = false;  // every query sees every key of the step
  int32_t keys[kStep];
  Word words[kStep];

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
    if (tile_is_full_) return true;
    if (mode_ == Mode::kVisible) {
      p_.plan.visible(b_, h_, block_, tile_start_, tile_keys_, tile_words_);
    } else {
      p_.plan.kept(b_, h_, block_, tile_start_, tile_keys_, tile_words_);
    }
    return true;
  }

  const Problem& p_;
  Mode mode_;
  int64_t b_, h_, block_;
  Word rows_;
  KeyShare share_;
  const uint8_t* tiles_;
  int64_t tile_start_ = -kBlock;
  int position_ = 0, tile_keys_ = 0;
  bool tile_is_full_ = false;
  Word tile_words_[kBlock];
};

}  // namespace attnpass
