// Walks the keys that some queries of a block see, a step at a time. Holes in a mask cost nothing.
#pragma once

#include "scores.h"

namespace attnpass {

#ifndef ATTNPASS_STEP
#define ATTNPASS_STEP 96
#endif
constexpr int kStep = ATTNPASS_STEP;

class KeyWalk {
 public:
  // `rows` has a bit for each query of the block that is wanted.
  KeyWalk(const Problem& p, Mode mode, int64_t b, int64_t h, int64_t block, Word rows)
      : p_(p), mode_(mode), b_(b), h_(h), block_(block), rows_(rows),
        tiles_(p.plan ? p.plan.tiles(b, h, block) : nullptr) {}

  // Gathers the next step's keys; false once there are none.
  bool next() {
    int taken = 0;
    while (taken < kStep && (position_ < tile_keys_ || open_next_tile())) {
      int position = position_;
      for (; position < tile_keys_ && taken < kStep; ++position) {
        keys[taken] = tile_start_ + position;
        words[taken] = tile_words_[position];
        taken += mode_ == Mode::kAsWritten || (tile_words_[position] & rows_);
      }
      position_ = position;
    }
    count = taken;
    return count > 0;
  }

  bool adjacent() const { return keys[count - 1] - keys[0] == count - 1; }

  int count = 0;
  int32_t keys[kStep];
  Word words[kStep];

 private:
  bool open_next_tile() {
    Tile state;
    do {
      tile_start_ += kBlock;
      if (tile_start_ >= p_.keys) return false;
      state = tiles_ ? Tile(tiles_[tile_start_ / kBlock]) : kFull;
    } while (state == kEmpty && mode_ == Mode::kVisible);
    position_ = 0;
    tile_keys_ = std::min<int64_t>(kBlock, p_.keys - tile_start_);
    if (state == kFull) {
      std::fill_n(tile_words_, tile_keys_, ~Word{0});
    } else if (mode_ == Mode::kVisible) {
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
  const uint8_t* tiles_;
  int64_t tile_start_ = -kBlock;
  int position_ = 0, tile_keys_ = 0;
  Word tile_words_[kBlock];
};

}  // namespace attnpass
