// Vector primitives. Compiler vector types give one source for AVX-512, AVX2 and NEON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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
#if ATTNPASS_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

inline bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Flags __attribute__((vector_size(4 * kLanes)));  // all ones or zero in each lane
typedef uint32_t UintVec __attribute__((vector_size(4 * kLanes)));

template <class V = Vec>
ATTNPASS_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
ATTNPASS_INLINE void store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

ATTNPASS_INLINE Vec splat(float x) { return x - Vec{}; }

// Calls body(i) for the start of each vector in `count` floats. Rows are short, so the loop itself must be cheap.
template <class Body>
ATTNPASS_INLINE void each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) body(i), body(i + kLanes), body(i + 2 * kLanes), body(i + 3 * kLanes);
  for (; i < count; i += kLanes) body(i);
}

#if defined(__FMA__) && ATTNPASS_LANES * 32 == (defined(__AVX512F__) ? 512 : 256)
// GCC would load a vector again for each use, and then wait for the loads.
ATTNPASS_INLINE Vec in_register(Vec x) {
  asm("" : "+v"(x));
  return x;
}

// And it would move sums from register to register, until some spill.
ATTNPASS_INLINE Vec plus_product(Vec sum, Vec x, Vec y) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
  return sum;
}

// Reads `y` without a register.
ATTNPASS_INLINE Vec plus_product(Vec sum, Vec x, const float* y) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "m"(*reinterpret_cast<const Vec*>(y)));
  return sum;
}
#else
ATTNPASS_INLINE Vec in_register(Vec x) { return x; }
ATTNPASS_INLINE Vec plus_product(Vec sum, Vec x, Vec y) { return sum + x * y; }
ATTNPASS_INLINE Vec plus_product(Vec sum, Vec x, const float* y) { return sum + x * load(y); }
#endif

// `= {}` may become a slow string instruction, which also keeps the sums in memory.
template <int Rows, int Columns>
ATTNPASS_INLINE void clear(Vec (&sums)[Rows][Columns]) {
  ATTNPASS_UNROLL
  for (int n = 0; n < Rows * Columns; ++n) sums[n / Columns][n % Columns] = Vec{};
}

// Hides how an address came about. GCC would keep a counter for each use of it, and run out of registers.
template <class T>
ATTNPASS_INLINE T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

// Keeps `best` when `x` is NaN: the NaN reaches the result through its own weight.
ATTNPASS_INLINE Vec larger(Vec x, Vec best) { return x > best ? x : best; }

// Keeps a NaN. GCC finds the one instruction for this only if it cannot see that `floor` is a constant.
ATTNPASS_INLINE Vec at_least(Vec x, float floor) {
  asm("" : "+r"(floor));
  return larger(splat(floor), x);
}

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

// Lanes of `a`, then of `b`, by their numbers.
template <int... kPicked, class V>
ATTNPASS_INLINE V picked(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicked...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kPicked...});
#endif
}

// Lane i is lane kSource(i) of `a` followed by `b`.
template <auto kSource, class V>
ATTNPASS_INLINE V mapped(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return picked<kSource(kLane)...>(a, b);
  }(std::make_integer_sequence<int, kLanes>{});
}

// Joins all lanes that are a multiple of kApart apart, and leaves the result in each of them.
template <int kApart, class Join>
ATTNPASS_INLINE Vec folded(Vec x, Join join) {
  if constexpr (kApart == kLanes) {
    return x;
  } else {
    return folded<2 * kApart>(join(mapped<[](int lane) { return lane ^ kApart; }>(x, x), x), join);
  }
}

ATTNPASS_INLINE float sum_lanes(Vec x) { return folded<1>(x, std::plus{})[0]; }
ATTNPASS_INLINE bool any(Flags flags) {
#if defined(__AVX2__) && ATTNPASS_LANES == 8
  return _mm256_movemask_ps((Vec)flags);
#elif defined(__AVX512F__) && ATTNPASS_LANES == 16
  return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags);
#else
  return sum_lanes((Vec)(flags & 0x3f800000)) != 0.f;
#endif
}

ATTNPASS_INLINE bool is_finite(const float* x, int64_t count) {
  Flags bad{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) bad |= load(x + i) * 0.f != 0.f;
  return !any(bad) && std::all_of(x + i, x + count, [](float y) { return y * 0.f == 0.f; });
}

ATTNPASS_INLINE Vec inverse_of_sum(Vec x) { return x == 0.f ? Vec{} : 1.f / x; }

// For a sum of weights, which is at least about 1, or NaN. Zero gives zero.
ATTNPASS_INLINE Vec log_of_sum(Vec x) {
  const Flags power = ((Flags)x - 0x3f3504f3) >> 23;  // leaves a factor between the roots of 1/2 and 2
  const Vec rest = (Vec)((Flags)x - (power << 23)), s = (rest - 1.f) / (rest + 1.f), y = s * s;
  const Vec series = s * (2.f + y * (2.f / 3 + y * (2.f / 5 + y * (2.f / 7 + y * (2.f / 9)))));
  return x > 0.f ? series + __builtin_convertvector(power, Vec) * 0.693147181f : x;
}

// e^x = 2^n 2^r, with an integer n and |r| <= 1/2. Valid for |x| <= 80.
template <int kBias = 127>
struct Exponential {
  Vec power, r;  // power is 2^(n + kBias - 127), and zero at n = -kBias

  ATTNPASS_INLINE explicit Exponential(Vec x) {
    constexpr float kLog2e = 1.44269504f;
    // Adding 1.5 * 2^23 rounds to an integer, and leaves the biased exponent in the low bits.
    constexpr float kRounder = 12582912.f + kBias;
    const Vec rounded = x * kLog2e + kRounder;
    r = x * kLog2e - (rounded - kRounder);
    power = (Vec)((UintVec)rounded << 23);
  }
};

// x = e^x, for x <= 0. Each step is taken for all N vectors in turn: one chain alone is too long for the
// processor to overlap with the next.
// `kCoarse` is for results that will be truncated to bfloat16. They come out higher by what that takes off on average.
template <bool kCoarse = false, int N>
ATTNPASS_INLINE void exp_nonpositive(Vec (&x)[N]) {
  // Flushing to zero as early as e^-79.7 = 2^-115 avoids subnormals, which are slow to multiply.
  constexpr int kBias = 115;
  constexpr float kLowest = -79.7f, kUnbias = (1 << (127 - kBias)) * (kCoarse ? 1.0028f : 1.f);
  // Fits of 2^r on [-1/2, 1/2], with relative errors of 9e-8 and 1e-4.
  constexpr float kFine[] = {1.32647273e-3f, 9.67151269e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1.f};
  constexpr float kRough[] = {5.50089316e-2f, 2.42210960e-1f, 6.93282926e-1f, 1.f};
  const float* const terms = kCoarse ? kRough : kFine;
  Vec power[N], r[N];
  ATTNPASS_UNROLL
  for (int i = 0; i < N; ++i) x[i] = at_least(x[i], kLowest);
  ATTNPASS_UNROLL
  for (int i = 0; i < N; ++i) {
    const Exponential<kBias> split(x[i]);
    power[i] = split.power, r[i] = split.r, x[i] = splat(terms[0] * kUnbias);
  }
  ATTNPASS_UNROLL
  for (int n = 1; n < (kCoarse ? 4 : 6); ++n) {
    ATTNPASS_UNROLL
    for (int i = 0; i < N; ++i) x[i] = x[i] * r[i] + terms[n] * kUnbias;
  }
  ATTNPASS_UNROLL
  for (int i = 0; i < N; ++i) x[i] *= power[i];
}

ATTNPASS_INLINE Vec exp_nonpositive(Vec x) {
  Vec one[] = {x};
  exp_nonpositive(one);
  return one[0];
}

// Goes through e^2x - 1, which keeps the relative error small near zero.
ATTNPASS_INLINE Vec tanh(Vec x) {
  x = x > 10.f ? splat(10.f) : x;
  x = at_least(x, -10.f);
  const auto [power, r] = Exponential<>(x + x);
  // A fit of (2^r - 1) / r on [-1/2, 1/2], with a relative error of 1e-8.
  Vec p = r * 1.53952526e-4f + 1.33907003e-3f;
  p = p * r + 9.61826276e-3f;
  p = p * r + 5.55035770e-2f;
  p = p * r + 2.40226492e-1f;
  p = p * r + 6.93147182e-1f;
  const Vec grown = power * (p * r) + (power - 1.f);
  return grown / (grown + 2.f);
}

}  // namespace attnpass
