// What one 32-bit word of a product's operands holds, and how two words multiply.
#pragma once

#include "simd.h"

namespace attnpass {

struct Floats {
  static ATTNPASS_INLINE Vec broadcast(const float* word) { return splat(*word); }
  static ATTNPASS_INLINE Vec times(Vec x, Vec y) { return x * y; }
  static ATTNPASS_INLINE Vec plus_times(Vec sum, Vec x, Vec y) { return sum + x * y; }
  template <class Other>
  static ATTNPASS_INLINE Vec plus_times_in_place(Vec sum, Vec x, Other y) { return plus_product(sum, x, y); }
  ATTNPASS_INLINE Vec finish(Vec sum) const { return sum; }
};

// Two bfloat16 numbers that are neighbours along the sum, the first in the low half. Their products are exact
// in float32, so only a factor has to wait until the end.
struct Pairs {
#ifdef ATTNPASS_EMULATE_PAIRS
  static constexpr bool kIsEmulated = true;
#else
  static constexpr bool kIsEmulated = false;
#endif
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  static constexpr bool kUsed = true;
#else
  static constexpr bool kUsed = kIsEmulated;
#endif
  float factor = 1.f;

  // Groups widen bfloat16 in registers, and no timing on an Intel processor has shown pairs to beat that.
  static bool suit_groups() { return kUsed && (kIsEmulated || !is_intel()); }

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
  static ATTNPASS_INLINE Vec plus_times_in_place(Vec sum, Vec x, Vec y) {
#if defined(__AVX512BF16__) && ATTNPASS_LANES == 16
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));  // as in plus_product
    return sum;
#else
    return plus_times(sum, x, y);
#endif
  }
  static ATTNPASS_INLINE Vec plus_times_in_place(Vec sum, Vec x, const float* y) { return plus_times(sum, x, load(y)); }
  ATTNPASS_INLINE Vec finish(Vec sum) const { return sum * factor; }

  // GCC 12 for Arm would load a constant that it can see as a float16 one.
  static ATTNPASS_INLINE Vec ones() { return (Vec)(UintVec{} + opaque(0x3f803f80u)); }
  static ATTNPASS_INLINE Vec truncated(Vec first, Vec second) { return (Vec)((UintVec)first >> 16 | ((UintVec)second & kHigh)); }
  static ATTNPASS_INLINE Vec rounded(Vec first, Vec second) {
#if defined(__AVX512BF16__) && ATTNPASS_LANES == 16
    const UintVec in_turn = lane_numbers() * 0x10001u + (kLanes << 16);
    return (Vec)_mm512_permutexvar_epi16((__m512i)in_turn, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    auto raised = [](Vec x) { return x == x ? (Vec)((UintVec)x + 0x8000u) : x; };  // a NaN could wrap around
    return truncated(raised(first), raised(second));
#endif
  }

  // Joins two vectors of bfloat16 numbers into two of pairs, which take turns to hold four neighbours.
  static ATTNPASS_INLINE void zip(Vec first, Vec second, Vec* to) {
    typedef uint16_t Numbers __attribute__((vector_size(sizeof(Vec))));
    [&]<int... kAt>(std::integer_sequence<int, kAt...>) __attribute__((always_inline)) {
      to[0] = (Vec)picked<(kAt % 2 * 2 * kLanes + kAt / 8 * 8 + kAt % 8 / 2)...>((Numbers)first, (Numbers)second);
      to[1] = (Vec)picked<(kAt % 2 * 2 * kLanes + kAt / 8 * 8 + kAt % 8 / 2 + 4)...>((Numbers)first, (Numbers)second);
    }(std::make_integer_sequence<int, 2 * kLanes>{});
  }

  // Rounds `count` rows of `width` floats to bfloat16, and joins them two by two. `to` may be `rows`.
  static void round_rows(const float* rows, int64_t stride, int count, int64_t width, float* to) {
    for (int row = 0; row < count; row += 2, rows += 2 * stride, to += width) {
      each_vector(width, [&](int64_t i) { store(to + i, rounded(load(rows + i), row + 1 < count ? load(rows + stride + i) : Vec{})); });
    }
  }

  // Joins `count` rows of `width` bfloat16 numbers two by two. Their `stride` counts words.
  static void join_rows(const float* rows, int64_t stride, int count, int64_t width, float* to) {
    for (int row = 0; row < count; row += 2) {
      const uint16_t* __restrict first = reinterpret_cast<const uint16_t*>(rows + row * stride);
      uint32_t* __restrict words = reinterpret_cast<uint32_t*>(to) + row / 2 * width;
      if (row + 1 < count) {
        for (int64_t i = 0; i < width; ++i) words[i] = first[i] | uint32_t{first[2 * stride + i]} << 16;
      } else {
        for (int64_t i = 0; i < width; ++i) words[i] = first[i];
      }
    }
  }

 private:
  static constexpr uint32_t kHigh = 0xffff0000u;
};

}  // namespace attnpass
