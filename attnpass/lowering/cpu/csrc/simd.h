// Vector primitives. Compiler vector types give one source for AVX-512, AVX2 and NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#ifndef ATTNPASS_LANES
#if defined(__AVX512F__)
#define ATTNPASS_LANES 16
#elif defined(__AVX2__)
#define ATTNPASS_LANES 8
#else
#define ATTNPASS_LANES 4
#endif
#endif

#define ATTNPASS_INLINE inline __attribute__((always_inline))
#define ATTNPASS_UNROLL _Pragma("GCC unroll 16")

namespace attnpass {

constexpr int kLanes = ATTNPASS_LANES;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Flags __attribute__((vector_size(4 * kLanes)));  // all ones or zero in each lane
typedef uint32_t UintVec __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

template <class V = Vec>
ATTNPASS_INLINE V load(const float* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
ATTNPASS_INLINE void store(float* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

ATTNPASS_INLINE Vec splat(float x) { return x - Vec{}; }

// Keeps `best` when `x` is NaN: the NaN reaches the result through its own weight.
ATTNPASS_INLINE Vec larger(Vec x, Vec best) { return x > best ? x : best; }

ATTNPASS_INLINE UintVec lane_numbers() {
  UintVec numbers;
  ATTNPASS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Lane i is set when bit `first` + i is.
ATTNPASS_INLINE Flags flags_from_bits(uint32_t bits, int first = 0) {
  const UintVec lane_bit = (UintVec{} + (1u << first)) << lane_numbers();
  return (lane_bit & bits) == lane_bit;
}

ATTNPASS_INLINE float sum_lanes(Vec x) {
  Quad total = {x[0], x[1], x[2], x[3]};
  ATTNPASS_UNROLL
  for (int lane = 4; lane < kLanes; lane += 4) total += Quad{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
  return (total[0] + total[2]) + (total[1] + total[3]);
}

ATTNPASS_INLINE float max_lanes(Vec x) {
  float best = x[0];
  for (int lane = 1; lane < kLanes; ++lane) best = x[lane] > best ? x[lane] : best;
  return best;
}

// e^x = power * (1 + rest), with `power` a power of two. Valid for |x| <= 80.
struct Exponential {
  Vec power, rest;
};

ATTNPASS_INLINE Exponential split_exponential(Vec x) {
  constexpr float kLog2e = 1.44269504f;
  // Adding 1.5 * 2^23 rounds to an integer, and the 127 leaves a biased exponent in the low bits.
  constexpr float kRounder = 12582912.f + 127.f;
  const Vec rounded = x * kLog2e + kRounder;
  const Vec r = x * kLog2e - (rounded - kRounder);
  // A fit of (2^r - 1) / r on [-1/2, 1/2], with a relative error of 1e-8.
  Vec p = r * 1.53952526e-4f + 1.33907003e-3f;
  p = p * r + 9.61826276e-3f;
  p = p * r + 5.55035770e-2f;
  p = p * r + 2.40226492e-1f;
  p = p * r + 6.93147182e-1f;
  return {(Vec)((UintVec)rounded << 23), p * r};
}

// For x <= 0. Flushes to zero early, because subnormal weights are slow to multiply.
ATTNPASS_INLINE Vec exp_nonpositive(Vec x) {
  const auto [power, rest] = split_exponential(x);
  return x < -80.f ? Vec{} : power * rest + power;
}

// Goes through e^2x - 1, which keeps the relative error small near zero.
ATTNPASS_INLINE Vec tanh(Vec x) {
  x = x > 10.f ? splat(10.f) : x;
  x = x < -10.f ? splat(-10.f) : x;
  const auto [power, rest] = split_exponential(x + x);
  const Vec grown = power * rest + (power - 1.f);
  return grown / (grown + 2.f);
}

// to[c][r] = from[r][c]
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
  const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
  for (int64_t r = 0; r < whole_rows; r += 4) {
    for (int64_t c = 0; c < whole_columns; c += 4) {
      Quad x[4];
      ATTNPASS_UNROLL
      for (int i = 0; i < 4; ++i) x[i] = load<Quad>(from + (r + i) * from_stride + c);
      const Quad low01 = {x[0][0], x[1][0], x[0][1], x[1][1]}, high01 = {x[0][2], x[1][2], x[0][3], x[1][3]};
      const Quad low23 = {x[2][0], x[3][0], x[2][1], x[3][1]}, high23 = {x[2][2], x[3][2], x[2][3], x[3][3]};
      float* corner = to + c * to_stride + r;
      store(corner, Quad{low01[0], low01[1], low23[0], low23[1]});
      store(corner + to_stride, Quad{low01[2], low01[3], low23[2], low23[3]});
      store(corner + 2 * to_stride, Quad{high01[0], high01[1], high23[0], high23[1]});
      store(corner + 3 * to_stride, Quad{high01[2], high01[3], high23[2], high23[3]});
    }
  }
  for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

}  // namespace attnpass
