// Reading and writing tensors of any stride and float type as rows of float32.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "convert.h"

namespace attnpass {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

template <class Body>
ATTNPASS_INLINE void with_element_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kBFloat16: return body(c10::BFloat16{});
    case Dtype::kFloat16: return body(c10::Half{});
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Rows of floats that lie an odd number of cache lines apart use all sets of the cache.
constexpr int64_t pitch_for(int64_t floats) { return round_up(floats, 16) | 16; }

// A [batch, head, row, column] tensor. A broadcast dimension has stride zero.
struct Strided {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t offset(int64_t b, int64_t h, int64_t row) const { return b * batch_stride + h * head_stride + row * row_stride; }
  float* floats(int64_t offset) const { return static_cast<float*>(data) + offset; }
  int64_t element_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  char* address(int64_t offset) const { return static_cast<char*>(data) + offset * element_bytes(); }
  Strided from_column(int64_t column) const {
    return {address(column * column_stride), dtype, batch_stride, head_stride, row_stride, column_stride};
  }
  bool has_float_rows() const { return dtype == Dtype::kFloat32 && column_stride == 1; }

  bool has_pairs(int64_t columns) const {
    const int64_t steps = columns | batch_stride | head_stride | row_stride | reinterpret_cast<intptr_t>(data) / 2;
    return dtype == Dtype::kBFloat16 && column_stride == 1 && steps % 2 == 0;
  }
  // The same memory as rows of words, which are copied like floats.
  Strided as_pairs() const { return {data, Dtype::kFloat32, batch_stride / 2, head_stride / 2, row_stride / 2, 1}; }

  // Copies `rows` rows of `count` numbers to rows `pitch` apart, and fills the whole vectors of `width` up with zeros.
  void read_rows(int64_t offset, int64_t rows, int64_t count, float* to, int64_t width, int64_t pitch, float factor = 1.f) const {
    with_element_type(dtype, [&, *this]<class Element>(Element) {
      const Element* __restrict from = static_cast<const Element*>(data) + offset;
      const int64_t whole = column_stride == 1 ? count - count % kLanes : 0;
      for (float* __restrict row = to; row != to + rows * pitch; row += pitch, from += row_stride) {
        each_vector(whole, [&](int64_t i) { store(row + i, widen(from + i) * factor); });
        if (whole == width) continue;
        int64_t i = whole;
        for (; i + kLanes <= width; i += kLanes) store(row + i, Vec{});
        if (whole) {
          store(row + count - kLanes, widen(from + count - kLanes) * factor);
          continue;
        }
        for (i = 0; column_stride == -1 && i + kLanes <= count; i += kLanes) {  // a bias by distance
          const Vec x = widen(from - i - (kLanes - 1));
          store(row + i, mapped<[](int lane) { return kLanes - 1 - lane; }>(x, x) * factor);
        }
        for (; i < count; ++i) row[i] = static_cast<float>(from[i * column_stride]) * factor;
      }
    });
  }

  ATTNPASS_INLINE void read(int64_t offset, int64_t count, float* __restrict to) const {
    if (!has_float_rows()) return read_rows(offset, 1, count, to, count, count);
    int64_t i = 0;
    for (const float* from = floats(offset); i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
    for (; i < count; ++i) to[i] = *floats(offset + i);
  }

  // Rows far apart defeat the hardware's prefetcher. The row need not exist.
  ATTNPASS_INLINE void prefetch(int64_t offset, int64_t count) const {
    for (int64_t byte = 0; byte < count * element_bytes(); byte += 64) __builtin_prefetch(address(offset) + byte);
  }

  // The row in place if it can be, else converted into `spare`.
  ATTNPASS_INLINE const float* row(int64_t offset, int64_t count, float* spare) const {
    if (has_float_rows()) return floats(offset);
    read(offset, count, spare);
    return spare;
  }

  void fill(int64_t offset, int64_t count, float value) const {
    with_element_type(dtype, [&](auto element) {
      std::fill_n(static_cast<decltype(element)*>(data) + offset, count, static_cast<decltype(element)>(value));
    });
  }

  // The inverse of read_rows, perhaps with a factor for each row. Outputs are ours, so their columns are adjacent.
  void write_rows(int64_t offset, int64_t rows, int64_t count, const float* from, int64_t width, const float* factors = nullptr) const {
    with_element_type(dtype, [&, *this]<class Element>(Element) {
      Element* __restrict to = static_cast<Element*>(data) + offset;
      const int64_t whole = count - count % kLanes;
      for (int64_t i = 0; i < rows; ++i, to += row_stride) {
        const float *__restrict row = from + i * width, factor = factors ? factors[i] : 1.f;
        for (int64_t d = 0; d + kLanes < whole; d += 2 * kLanes) {
          narrow_all(to + d, {load(row + d) * factor, load(row + d + kLanes) * factor});
        }
        if (whole & kLanes) narrow(to + whole - kLanes, load(row + whole - kLanes) * factor);
        for (int64_t d = whole; d < count; ++d) to[d] = static_cast<Element>(row[d] * factor);
      }
    });
  }

  void write(int64_t offset, int64_t count, const float* from) const { write_rows(offset, 1, count, from, count); }
};

// Working memory, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats) : data_(static_cast<float*>(::operator new(4 * floats, kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator float*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  float* data_;
};

}  // namespace attnpass
