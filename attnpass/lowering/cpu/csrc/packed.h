// One head's K or V as adjacent rows of 32-bit words.
//
// Models hand over heads interleaved by token. Rows that far apart evict each other from the cache and
// the TLB, so each thread copies the rows that it visits, once for all the blocks of a head.
#pragma once

#include <bit>
#include <numeric>
#include <vector>

#include "keys.h"

namespace attnpass {

class PackedRows {
 public:
  // Copies are `spread` if they will be read down their columns.
  PackedRows(const Problem& p, const Strided& from, int64_t size, bool spread)
      : from_(from), size_(size), in_place_(from.has_float_rows() && (from.row_stride == size || is_read_seldom(p, from))),
        pitch_(spread && !in_place_ && size > 64 ? pitch_for(size) : size),
        slots_(in_place_ ? 0 : std::min<int64_t>(std::bit_ceil<uint64_t>(p.keys), kMostSlots)), held_(slots_, -1),
        rows_(std::min(slots_, p.keys) * pitch_), scattered_(std::min<int64_t>(kStep, p.keys) * pitch_) {}

  void turn_to(int64_t b, int64_t kv_head) {
    const int64_t head = from_.offset(b, kv_head, 0);
    if (head != head_) std::fill(held_.begin(), held_.end(), -1);
    head_ = head;
  }

  Scalars of(const KeyWalk& walk) {
    const int32_t first = walk.keys[0];
    if (walk.adjacent() && (in_place_ || slot(first) + walk.count <= slots_)) {
      if (!in_place_) hold(first, walk.count);
      return {row(first), in_place_ ? from_.row_stride : pitch_, 1};
    }
    for (int k = 0; k < walk.count; ++k) std::copy_n(row(walk.keys[k]), size_, scattered_ + k * pitch_);
    return {scattered_, pitch_, 1};
  }

 private:
  // Bounds each thread's memory. Longer heads wrap around, which still serves a sliding window.
  static constexpr int64_t kMostSlots = 8192;

  // Too seldom to pay for a copy, by wide panels. Rows that lie whole pages apart share a few sets of the cache.
  static bool is_read_seldom(const Problem& p, const Strided& from) {
    return kPanel > 16 && !p.matrix_unit && p.blocks() * p.heads <= (from.row_stride % 1024 ? 6 : 1) * p.kv_heads;
  }

  int64_t slot(int32_t key) const { return key & (slots_ - 1); }

  // Copies from the first to the last of these rows that is missing.
  void hold(int32_t first, int count) {
    int32_t* const held = held_.data() + slot(first);
    int32_t differs = 0;
    for (int k = 0; k < count; ++k) differs |= held[k] ^ (first + k);
    if (!differs) return;
    int k = 0;
    while (held[k] == first + k) ++k;
    while (held[count - 1] == first + count - 1) --count;
    std::iota(held + k, held + count, first + k);
    const int64_t offset = head_ + first * from_.row_stride;
    float* const to = rows_ + slot(first) * pitch_;
    if (!from_.has_float_rows()) return from_.read_rows(offset + k * from_.row_stride, count - k, size_, to + k * pitch_, size_, pitch_);
    // read_rows multiplies, which would change a pair that looks like a subnormal float or a NaN.
    for (; k < count; ++k) from_.read(offset + k * from_.row_stride, size_, to + k * pitch_);
  }

  ATTNPASS_INLINE const float* row(int32_t key) {
    if (in_place_) return from_.floats(head_ + key * from_.row_stride);
    float* packed = rows_ + slot(key) * pitch_;
    if (held_[slot(key)] != key) {
      from_.prefetch(head_ + (key + 16) * from_.row_stride, size_);
      from_.read(head_ + key * from_.row_stride, size_, packed);
    }
    held_[slot(key)] = key;
    return packed;
  }

  Strided from_;
  int64_t size_;
  bool in_place_;
  int64_t pitch_, slots_, head_ = -1;
  std::vector<int32_t> held_;
  Scratch rows_, scattered_;
};

}  // namespace attnpass
