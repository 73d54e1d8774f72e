// Fetches the memory that the next step will need, a little at a time, while this step multiplies.
//
// A burst of fetches would fill the processor's queue of misses and stall it, so memory and arithmetic would take turns.
#pragma once

#include "strided.h"

namespace attnpass {

class Lookahead {
 public:
  // A loop keeps a copy of this in registers, and hands it back at the end.
  struct Cursor {
    const intptr_t* next = nullptr;
    int64_t credit = kNever;
  };

  void clear() { end_ = pieces_; }

  // `rows` runs of `count` elements, `stride` apart. They need not exist.
  void add(const Strided& tensor, int64_t offset, int64_t rows, int64_t stride, int64_t count) {
    if (tensor.column_stride != 1 || count <= 0 || rows <= 0) return;
    if (stride == count || stride == 0) count *= stride ? rows : 1, rows = 1;
    const int64_t per_row = ceil_div(count * tensor.element_bytes(), kPiece), room = pieces_ + kMostPieces - end_;
    intptr_t row = reinterpret_cast<intptr_t>(tensor.address(offset));
    stride *= tensor.element_bytes();
    if (rows == 1 || per_row <= 2) {
      const int64_t taken = std::min(rows * per_row, room), second = rows > 1 && per_row == 1 ? stride : kPiece;
      write_pairs(end_, row, second, rows > 1 && per_row == 2 ? stride : 2 * second, taken), end_ += taken;
      return;
    }
    intptr_t *to = end_, *const last = end_ + std::min(rows * per_row, room);
    for (; to + per_row <= last; to += per_row, row += stride) write_pairs(to, row, kPiece, 2 * kPiece, per_row);
    end_ = to;
  }

  // Spreads the fetches over about so many multiply-adds of vectors. Masks and padded tiles make that a guess, which
  // is taken to be off by as much as the one before.
  void start(float guess) {
    const float work = guess * (guess_ > 0.f ? std::clamp(work_done() / guess_, 0.3f, 2.f) : 1.f);
    guess_ = guess, cursor = {pieces_, end_ == pieces_ ? kNever : 0};
    if (end_ == pieces_) return void(guess_ = 0.f);
    *end_ = end_[-1];
    // Both halves of the list are fetched together, since memory serves two streams faster than one.
    half_ = (end_ - pieces_ + 1) / 2, stop_ = pieces_ + half_;
    price_ = std::clamp(2 * work / (end_ - pieces_), 1.f, 1e9f);
  }

  ATTNPASS_INLINE void after(int work, Cursor& at) const {
    for (at.credit -= work; __builtin_expect(at.credit < 0, 0);) {
      ATTNPASS_UNROLL
      for (int line = 0; line < 4; ++line) __builtin_prefetch(reinterpret_cast<void*>(at.next[line / 2 * half_] + line % 2 * 64), 0, 2);
      at.credit = ++at.next == stop_ ? kNever : at.credit + price_;
    }
  }

  Cursor cursor;

 private:
  static constexpr int64_t kPiece = 128, kMostPieces = 2048, kNever = int64_t{1} << 62;

  int64_t work_done() const {
    return (cursor.next == stop_ ? (half_ - 1) * price_ + kNever : (cursor.next - pieces_) * price_) - cursor.credit;
  }

  // Two pieces `second` apart, and again after each `step`.
  static ATTNPASS_INLINE void write_pairs(intptr_t* to, intptr_t first, int64_t second, int64_t step, int64_t count) {
    typedef intptr_t Four __attribute__((vector_size(4 * sizeof(intptr_t))));
    Four pieces{first, first + second, first + step, first + step + second};
    for (int64_t i = 0; i < count; i += 4, pieces += 2 * step) std::memcpy(to + i, &pieces, sizeof pieces);
  }

  intptr_t pieces_[kMostPieces + 4], *end_ = pieces_;
  const intptr_t* stop_ = pieces_;
  int64_t price_ = 1, half_ = 0;
  float guess_ = 0.f;
};

}  // namespace attnpass
