// The bias of some rows in groups, for the keys of a step.
#pragma once

#include "groups.h"

namespace attnpass {

class RowBias {
 public:
  explicit RowBias(const Problem& p)
      : bias_(p.bias), end_(bias_.offset(p.batches - 1, p.heads - 1, p.queries - 1) + p.keys), copies_(bias_ ? kMostRows * kStep : 0) {}

  // In place, if the last vector of each row ends within the bias. What it holds past the last key is not used.
  RowList take(const Rows& rows, const KeyWalk& walk) {
    const int width = round_up(walk.count, kLanes), first = walk.keys[0];
    if (walk.adjacent() && bias_.column_stride == 1 && rows.last_offset(bias_) + first + width <= end_) {
      return starts_.of(bias_.from_column(first), rows);
    }
    if (walk.adjacent()) {
      rows.read(bias_, first, walk.count, copies_, width, width);
    } else {
      rows.each([&](int row, int64_t h, int64_t query) {
        const int64_t start = bias_.offset(rows.b, h, query);
        store(copies_ + (row + 1) * width - kLanes, Vec{});
        for (int k = 0; k < walk.count; ++k) bias_.read(start + walk.keys[k] * bias_.column_stride, 1, copies_ + row * width + k);
      });
    }
    return starts_.of(copies_, width, rows.count());
  }

 private:
  const Strided& bias_;
  const int64_t end_;
  Scratch copies_;
  RowStarts starts_;
};

}  // namespace attnpass
