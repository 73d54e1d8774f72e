// One head's K or V in bfloat16, with neighbouring keys joined into pairs, for a sum over the keys.
#pragma once

#include <vector>

#include "keys.h"
#include "transpose.h"

namespace attnpass {

// The blocks of a head tend to take the same steps, so each step is kept.
class JoinedRows {
 public:
  JoinedRows(const Problem& p, int64_t size)
      : size_(size), by_feature_(p.matrix_unit),
        steps_(p.blocks() * p.heads > p.kv_heads ? std::min(ceil_div(p.keys, kStep), kMostSteps) : 1),
        pairs_(steps_.size() * kPairs * size), spare_(by_feature_ ? kPairs * size : 0) {}

  // `rows()` gives the step's rows, and is called only if they are not held.
  template <class Rows>
  void turn_to(int64_t head, const KeyWalk& walk, Rows rows) {
    const int64_t slot = walk.keys[0] / kStep % steps_.size();
    const Step step{head, walk.keys[0], walk.count};
    current_ = pairs_ + slot * kPairs * size_;
    if (std::exchange(steps_[slot], walk.adjacent() ? step : Step{}) == step && walk.adjacent()) return;
    const Scalars from = rows();
    Pairs::join_rows(from.data, from.row_stride, walk.count, size_, by_feature_ ? spare_ : current_);
    if (by_feature_) transpose(spare_, size_, current_, kPairs, ceil_div(walk.count, 2), size_);
  }

  // A row for each feature, from an even key of the step on.
  Scalars columns(int first) const {
    return by_feature_ ? Scalars{current_ + first / 2, kPairs, 1} : Scalars{current_ + first / 2 * size_, 1, size_};
  }

 private:
  static constexpr int64_t kPairs = kStep / 2, kMostSteps = 8192 / kStep;

  struct Step {
    int64_t head = -1;
    int first = 0, count = 0;
    bool operator==(const Step&) const = default;
  };

  const int64_t size_;
  const bool by_feature_;  // as the matrix unit reads them
  std::vector<Step> steps_;
  Scratch pairs_, spare_;
  float* current_ = nullptr;
};

}  // namespace attnpass
