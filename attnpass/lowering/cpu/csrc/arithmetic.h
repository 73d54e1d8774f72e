// What one 32-bit word of a product's operands holds, and how two words multiply.
#pragma once

#include "simd.h"

namespace attnpass {

struct Floats {
  static ATTNPASS_INLINE Vec broadcast(const float* word) { return splat(*word); }
  static ATTNPASS_INLINE Vec times(Vec x, Vec y) { return x * y; }
  static ATTNPASS_INLINE Vec plus_times(Vec sum, Vec x, Vec y) { return sum + x * y; }
  ATTNPASS_INLINE Vec finish(Vec sum) const { return sum; }
};

// Two bfloat16 numbers that are neighbours along the sum, the first in the low half. Their products are exact
// in float32, so only a factor has to wait until the end.
struct Pairs {
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || defined(ATTNPASS_EMULATE_PAIRS)
  static constexpr bool kUsed = true;
#else
  static constexpr bool kUsed = false;
#endif
  float factor = 1.f;

  static ATTNPASS_INLINE Vec broadcast(const float* word) { return (Vec)(UintVec{} + load<uint32_t>(word)); }
  static ATTNPASS_INLINE Vec times(Vec x, Vec y) { return plus_times(Vec{}, x, y); }
  static ATTNPASS_INLINE Vec plus_times(Vec sum, Vec x, Vec y) {
#if defined(__AVX512BF16__) && ATTNPASS_LANES == 16
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && ATTNPASS_LANES == 4
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(x), vreinterpretq_bf16_f32(y));
#else
    const UintVec a = (UintVec)x, b = (UintVec)y;
    return sum + (Vec)(a & kHigh) * (Vec)(b & kHigh) + (Vec)(a << 16) * (Vec)(b << 16);
#endif
  }
  ATTNPASS_INLINE Vec finish(Vec sum) const { return sum * factor; }

  // GCC 12 for Arm would load a constant that it can see as a float16 one.
  static ATTNPASS_INLINE Vec ones() { return (Vec)(UintVec{} + opaque(0x3f803f80u)); }
  static ATTNPASS_INLINE Vec truncated(Vec first, Vec second) { return (Vec)((UintVec)first >> 16 | ((UintVec)second & kHigh)); }
  static ATTNPASS_INLINE Vec rounded(Vec first, Vec second) {
    auto raised = [](Vec x) { return x == x ? (Vec)((UintVec)x + 0x8000u) : x; };  // a NaN could wrap around
    return truncated(raised(first), raised(second));
  }

  // Rounds `count` rows of `width` floats to bfloat16, and joins them two by two. `to` may be `rows`.
  static void round_rows(const float* rows, int64_t stride, int count, int64_t width, float* to) {
    for (int row = 0; row < count; row += 2, rows += 2 * stride, to += width) {
      each_vector(width, [&](int64_t i) { store(to + i, rounded(load(rows + i), row + 1 < count ? load(rows + stride + i) : Vec{})); });
    }
  }

  // Joins `count` rows of `width` bfloat16 numbers two by two.
  static void join_rows(const float* rows, int count, int64_t width, float* to) {
    for (int row = 0; row < count; row += 2) {
      const uint16_t* __restrict first = reinterpret_cast<const uint16_t*>(rows) + row * width;
      uint32_t* __restrict words = reinterpret_cast<uint32_t*>(to) + row / 2 * width;
      if (row + 1 < count) {
        for (int64_t i = 0; i < width; ++i) words[i] = first[i] | uint32_t{first[width + i]} << 16;
      } else {
        for (int64_t i = 0; i < width; ++i) words[i] = first[i];
      }
    }
  }

 private:
  static constexpr uint32_t kHigh = 0xffff0000u;
};

}  // namespace attnpass
