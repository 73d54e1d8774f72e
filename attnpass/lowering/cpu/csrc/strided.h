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

// A [batch, head, row, column] tensor. A broadcast dimension has stride zero.
struct Strided {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t offset(int64_t b, int64_t h, int64_t row) const { return b * batch_stride + h * head_stride + row * row_stride; }
  float* floats(int64_t offset) const { return static_cast<float*>(data) + offset; }
  bool has_float_rows() const { return dtype == Dtype::kFloat32 && column_stride == 1; }

  bool has_pairs(int64_t columns) const {
    const int64_t steps = columns | batch_stride | head_stride | row_stride | reinterpret_cast<intptr_t>(data) / 2;
    return dtype == Dtype::kBFloat16 && column_stride == 1 && steps % 2 == 0;
  }
  // The same memory as rows of words, which are copied like floats.
  Strided as_pairs() const { return {data, Dtype::kFloat32, batch_stride / 2, head_stride / 2, row_stride / 2, 1}; }

  ATTNPASS_INLINE void read(int64_t offset, int64_t count, float* __restrict to) const {
    with_element_type(dtype, [&](auto element) {
      const auto* __restrict from = static_cast<const decltype(element)*>(data) + offset;
      int64_t i = 0;
      for (; column_stride == 1 && i + kLanes <= count; i += kLanes) store(to + i, widen(from + i));
      for (; i < count; ++i) to[i] = static_cast<float>(from[i * column_stride]);
    });
  }

  // Rows far apart defeat the hardware's prefetcher. The row need not exist.
  ATTNPASS_INLINE void prefetch(int64_t offset, int64_t count) const {
    const int64_t width = dtype == Dtype::kFloat32 ? 4 : 2, start = reinterpret_cast<intptr_t>(data) + offset * width;
    for (int64_t byte = 0; byte < count * width; byte += 64) __builtin_prefetch(reinterpret_cast<void*>(start + byte));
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

  // Outputs are ours, so their columns are adjacent.
  void write(int64_t offset, int64_t count, const float* __restrict from, float factor = 1.f) const {
    with_element_type(dtype, [&](auto element) {
      using Element = decltype(element);
      Element* __restrict to = static_cast<Element*>(data) + offset;
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) narrow(to + i, load(from + i) * factor);
      for (; i < count; ++i) to[i] = static_cast<Element>(from[i] * factor);
    });
  }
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
