// A vector of float32 to and from memory of any float type. Compilers do not vectorise the scalar casts.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "simd.h"

namespace attnpass {

typedef uint16_t ShortVec __attribute__((vector_size(2 * kLanes)));

ATTNPASS_INLINE Vec widen(const float* from) { return load(from); }
ATTNPASS_INLINE void narrow(float* to, Vec x) { store(to, x); }

// No portable spelling of this is one instruction in every release of GCC.
ATTNPASS_INLINE Vec widen(const c10::BFloat16* from) {
#if defined(__AVX512F__) && ATTNPASS_LANES == 16
  return (Vec)((UintVec)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(__AVX2__) && ATTNPASS_LANES == 8
  const UintVec bytes = lane_numbers() * 0x02020000u + 0x01008080u;  // two zeros, then the lane's number
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), (__m256i)bytes);
#else
  return (Vec)(__builtin_convertvector(load<ShortVec>(from), UintVec) << 16);
#endif
}

// Rounds to nearest, and ties to even.
ATTNPASS_INLINE void narrow(c10::BFloat16* to, Vec x) {
  const UintVec bits = (UintVec)(x != x ? splat(kNaN) : x);
  const UintVec rounded = bits + 0x7fffu + (bits >> 16 & 1u);
#if defined(__AVX2__) && ATTNPASS_LANES == 8
  const __m256i halves = _mm256_shuffle_epi8((__m256i)rounded, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  store(to, _mm_blend_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1), 12));
#else
  store(to, __builtin_convertvector(rounded >> 16, ShortVec));
#endif
}

#if defined(__AVX512F__) && ATTNPASS_LANES == 16
ATTNPASS_INLINE Vec widen(const c10::Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
ATTNPASS_INLINE void narrow(c10::Half* to, Vec x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__F16C__) && ATTNPASS_LANES == 8
ATTNPASS_INLINE Vec widen(const c10::Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
ATTNPASS_INLINE void narrow(c10::Half* to, Vec x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__) && ATTNPASS_LANES == 4
ATTNPASS_INLINE Vec widen(const c10::Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
ATTNPASS_INLINE void narrow(c10::Half* to, Vec x) { store(to, vcvt_f16_f32(x)); }
#else
ATTNPASS_INLINE Vec widen(const c10::Half* from) {
  Vec x{};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = from[lane];
  return x;
}
ATTNPASS_INLINE void narrow(c10::Half* to, Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = float{x[lane]};
}
#endif

// For results of arithmetic, whose NaNs are quiet.
template <class Element, int Count>
ATTNPASS_INLINE void narrow_all(Element* to, const Vec (&x)[Count]) {
#if defined(__AVX2__) && ATTNPASS_LANES == 8
  // Rounds sixteen numbers at once, from their halves. The carry of an average says which way.
  if constexpr (std::is_same_v<Element, c10::BFloat16> && Count % 2 == 0) {
    const __m256i by_half = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100));
    ATTNPASS_UNROLL
    for (int v = 0; v < Count; v += 2) {
      const __m256i a = _mm256_shuffle_epi8((__m256i)x[v], by_half), b = _mm256_shuffle_epi8((__m256i)x[v + 1], by_half);
      const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b), nearly_half = _mm256_set1_epi16(0x7ffe);
      const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(low, (high & _mm256_set1_epi16(1)) | nearly_half), 15);
      // No NaN may wrap around.
      store(to + v * kLanes, _mm256_permute4x64_epi64(_mm256_max_epu16(_mm256_adds_epi16(high, carry), high), 0xd8));
    }
    return;
  }
#elif defined(__AVX512BF16__) && ATTNPASS_LANES == 16
  if constexpr (std::is_same_v<Element, c10::BFloat16> && Count % 2 == 0) {
    ATTNPASS_UNROLL
    for (int v = 0; v < Count; v += 2) store(to + v * kLanes, _mm512_cvtne2ps_pbh(x[v + 1], x[v]));
    return;
  }
#endif
  ATTNPASS_UNROLL
  for (int v = 0; v < Count; ++v) narrow(to + v * kLanes, x[v]);
}

// One load of bfloat16 numbers gives two vectors: the even ones and the odd ones.
template <class Element>
constexpr bool kCanSplit = std::is_same_v<Element, c10::BFloat16>;

// Calls body(v, vector) for `Count` vectors. With `kSplits`, each two of them are split like that.
template <int Count, bool kSplits, class Element, class Body>
ATTNPASS_INLINE void each_widened(const Element* from, Body body) {
  ATTNPASS_UNROLL
  for (int v = 0; v < Count; v += 1 + kSplits) {
    if constexpr (kSplits) {
      const UintVec both = (UintVec)in_register(load(from + v * kLanes));
      body(v, (Vec)(both << 16)), body(v + 1, (Vec)(both & 0xffff0000u));
    } else {
      body(v, in_register(widen(from + v * kLanes)));
    }
  }
}

// Leaves the even runs of lanes in `a`, and the odd ones in `b`.
template <int Run = 1>
ATTNPASS_INLINE void split(Vec& a, Vec& b) {
  const Vec even = mapped<[](int lane) { return lane / Run * Run + lane; }>(a, b);
  b = mapped<[](int lane) { return lane / Run * Run + lane + Run; }>(a, b), a = even;
}

template <int Run>
ATTNPASS_INLINE void rejoin(Vec& even, Vec& odd) {
  constexpr auto kLow = [](int lane) { return lane / Run % 2 * kLanes + lane / Run / 2 * Run + lane % Run; };
  constexpr auto kHigh = [](int lane) { return (lane + kLanes) / Run % 2 * kLanes + (lane + kLanes) / Run / 2 * Run + lane % Run; };
  const Vec first = mapped<kLow>(even, odd);
  odd = mapped<kHigh>(even, odd), even = first;
}

}  // namespace attnpass
