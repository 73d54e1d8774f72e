// Enough of Metal to build torch's FlexAttention shader as C++. A threadgroup is 32 fibres that run in lockstep.
#include <math.h>
#include <ucontext.h>

typedef unsigned uint;
typedef unsigned long ulong;
typedef unsigned char uchar;
typedef _Float16 half;
struct uint3 { uint x, y, z; };
struct ulong2 { ulong2(int) {} };

struct bfloat {
  unsigned short bits = 0;
  bfloat() = default;
  bfloat(float x) {
    uint wide = __builtin_bit_cast(uint, x);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};

namespace host {
constexpr uint kLanes = 32;
static ucontext_t scheduler, fibres[kLanes];
static uint lane;
static uint3 group;
static bool finished;
static void** buffers;

// Converts to whichever pointer type the kernel declares.
struct Buffer {
  int position;
  template <class T> operator T*() { return static_cast<T*>(buffers[position]); }
};

inline void run_group(void (*body)()) {
  static char stacks[kLanes][1 << 17];
  for (uint i = 0; i < kLanes; i++) {
    getcontext(&fibres[i]);
    fibres[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    fibres[i].uc_link = &scheduler;
    makecontext(&fibres[i], body, 0);
  }
  for (finished = false; !finished;)
    for (lane = 0; lane < kLanes; lane++) swapcontext(&scheduler, &fibres[lane]);
}

// Lane 0 does the work of a whole SIMD group.
template <class F> void each_cell(F f) {
  for (int cell = 0; lane == 0 && cell < 64; cell++) f(cell / 8, cell % 8);
}
}  // namespace host

namespace metal {
// One overload per type, as in Metal, so that a call with mixed types is ambiguous here too.
inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline int abs(int x) { return x < 0 ? -x : x; }
inline float abs(float x) { return fabsf(x); }
inline float floor(float x) { return floorf(x); }
inline float trunc(float x) { return truncf(x); }

namespace precise {
inline float exp(float x) { return expf(x); }
inline float exp2(float x) { return exp2f(x); }
inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline float tanh(float x) { return tanhf(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
}  // namespace precise

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) { swapcontext(&host::fibres[host::lane], &host::scheduler); }

template <class T, int, int> struct simdgroup_matrix {
  T cells[8][8] = {};
  T* thread_elements() { return cells[0]; }
};

template <class M, class T> void simdgroup_load(M& to, T* from, ulong stride, ulong2 = 0, bool transposed = false) {
  host::each_cell([&](int i, int j) { to.cells[i][j] = from[transposed ? j * stride + i : i * stride + j]; });
}

template <class M, class T> void simdgroup_store(M& from, T* to, ulong stride) {
  host::each_cell([&](int i, int j) { to[i * stride + j] = from.cells[i][j]; });
}

template <class M, class N> void simdgroup_multiply_accumulate(M& to, N& a, N& b, M& c) {
  host::each_cell([&](int i, int j) {
    float sum = c.cells[i][j];
    for (int k = 0; k < 8; k++) sum += float(a.cells[i][k]) * float(b.cells[k][j]);
    to.cells[i][j] = sum;
  });
}
}  // namespace metal

namespace c10::metal {
inline int floor_divide(int a, int b) { return a / b - (a % b && (a < 0) != (b < 0)); }
inline float floor_divide(float a, float b) { return floorf(a / b); }
inline int remainder(int a, int b) { return a - b * floor_divide(a, b); }
template <class A, class B> float remainder(A a, B b) { return float(a) - float(b) * floor_divide(float(a), float(b)); }
}  // namespace c10::metal
