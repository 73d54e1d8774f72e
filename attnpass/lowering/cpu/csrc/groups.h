// How the scores of a few rows lie in memory, and where those rows are.
//
// Rows come in groups of G: one, two or four. A group's scores lie key by key, so a vector holds G rows of kLanes / G
// keys. That fills the lanes for any number of queries and keys, where a panel would be mostly empty.
#pragma once

#include <numeric>

#include "keys.h"

namespace attnpass {

constexpr int kMostRows = 64, kMostGroups = kMostRows / 4;

// The same neighbouring queries of one block, in neighbouring heads. The heads of an item share K, V and the mask.
struct Rows {
  int64_t b, first_head, first_query;
  int heads, queries;

  int count() const { return heads * queries; }
  int64_t block() const { return first_query / kBlock; }
  Word bits() const { return low_bits(queries) << (first_query % kBlock); }
  int64_t head(int row) const { return heads == 1 ? first_head : first_head + row / queries; }
  int64_t query(int row) const { return first_query + (heads == 1 ? row : row % queries); }
  Rows only(int row) const { return {b, head(row), query(row), 1, 1}; }
  Rows last(int count) const { return {b, first_head, first_query + queries - count, 1, count}; }
  int64_t offset(const Strided& tensor, int row = 0) const {
    return row ? tensor.offset(b, head(row), query(row)) : tensor.offset(b, first_head, first_query);
  }
  int64_t last_offset(const Strided& tensor) const { return tensor.offset(b, first_head + heads - 1, first_query + queries - 1); }

  template <class Body>
  ATTNPASS_INLINE void each(Body body) const {
    for (int h = 0; h < heads; ++h) {
      for (int i = 0; i < queries; ++i) body(h * queries + i, first_head + h, first_query + i);
    }
  }

  // Copies `size` columns, from `column` on, as read_rows does.
  void read(Strided from, int64_t column, int64_t size, float* to, int64_t width, int64_t pitch) const {
    const int64_t first = offset(from) + column * from.column_stride;
    if (queries == 1) return from.row_stride = from.head_stride, from.read_rows(first, heads, size, to, width, pitch);
    for (int h = 0; h < heads; ++h) from.read_rows(first + h * from.head_stride, queries, size, to + h * queries * pitch, width, pitch);
  }
};

constexpr int group_size(int rows) { return rows < 3 ? rows : 4; }

template <class Body>
ATTNPASS_INLINE void with_group_size(int rows, Body body) {
  rows == 1 ? body.template operator()<1>() : rows == 2 ? body.template operator()<2>() : body.template operator()<4>();
}

struct GroupScores {
  float* data;
  int groups, stride;  // in floats, and whole vectors
  const int* ends;     // no row of a group sees the keys from its end on

  float* of(int group) const { return data + group * stride; }
  int size() const { return groups * stride; }

  // The whole vectors before a group's end.
  template <int G>
  int64_t length(int group) const { return (ends[group] * G + kLanes - 1) & -kLanes; }
};

// Rows of whole vectors, anywhere in memory. A list goes on past its last row, so that a tile need not stop there.
struct RowList {
  char* const* starts;
  Dtype dtype;

  template <class Element>
  Element* at(int row) const { return reinterpret_cast<Element*>(starts[row]); }
};

class RowStarts {
 public:
  RowList of(const Strided& tensor, const Rows& rows, float* filler = nullptr) {
    const int64_t step = tensor.row_stride * tensor.element_bytes();
    char** to = starts_;
    for (int h = 0; h < rows.heads; ++h) {
      char* row = tensor.address(rows.offset(tensor) + h * tensor.head_stride);
      for (int i = 0; i < rows.queries; ++i, row += step) *to++ = row;
    }
    return padded(rows.count(), tensor.dtype, filler);
  }

  RowList of(const Strided& tensor, int64_t head, const KeyWalk& walk, float* filler = nullptr) {
    char* const first = tensor.address(head);
    const int64_t step = tensor.row_stride * tensor.element_bytes(), count = walk.count;
    if (walk.adjacent()) return evenly(first + walk.keys[0] * step, step, count, tensor.dtype, filler);
    for (int k = 0; k < count; ++k) starts_[k] = first + walk.keys[k] * step;
    return padded(count, tensor.dtype, filler);
  }

  RowList of(float* rows, int64_t width, int count) {
    return evenly(reinterpret_cast<char*>(rows), 4 * width, count, Dtype::kFloat32, nullptr);
  }
  RowList list(Dtype dtype) const { return {starts_, dtype}; }

 private:
  RowList evenly(char* row, int64_t step, int count, Dtype dtype, float* filler) {
    for (int i = 0; i < count; ++i, row += step) starts_[i] = row;
    return padded(count, dtype, filler);
  }

  // Rows that will be written need a `filler`. Others repeat the last.
  RowList padded(int count, Dtype dtype, float* filler) {
    std::fill_n(starts_ + count, kLanes, filler ? reinterpret_cast<char*>(filler) : starts_[count - 1]);
    return {starts_, dtype};
  }

  char* starts_[kStep + kLanes];
};

// How the rows of an operand will be read.
struct Reading {
  bool as_floats = false;
  int strips = 0;  // how often their columns are gone through, a narrow strip of all rows at a time
};

// An operand's rows: in place, or copied as floats if they are no whole vectors or a copy is faster to read.
class RowSource {
 public:
  RowSource(const Strided& from, int64_t size, int most_rows)
      : from_(from), size_(size), width_(round_up(size, kLanes)), pitch_(pitch_for(size)),
        is_loadable_(from.column_stride == 1 && size == width_),
        fitting_(8 * 4096 / std::gcd<int64_t>(from.row_stride * from.element_bytes(), 4096)), copies_(most_rows * pitch_) {}

  RowList take(const Rows& rows, Reading reading) {
    if (stays(reading, rows.queries)) return starts_.of(from_, rows);
    rows.read(from_, 0, size_, copies_, width_, pitch_);
    return starts_.of(copies_, pitch_, rows.count());
  }

  RowList take(int64_t b, int64_t kv_head, const KeyWalk& walk, Reading reading) {
    const int64_t head = from_.offset(b, kv_head, 0);
    if (stays(reading, walk.count)) return starts_.of(from_, head, walk);
    const int run = walk.adjacent() ? walk.count : 1;
    for (int k = 0; k < walk.count; k += run) {
      from_.read_rows(head + walk.keys[k] * from_.row_stride, run, size_, copies_ + k * pitch_, width_, pitch_);
    }
    return starts_.of(copies_, pitch_, walk.count);
  }

 private:
  bool stays(Reading reading, int rows) const {
    if (from_.dtype != Dtype::kFloat32 && (reading.as_floats || reading.strips > kRegisters / 2)) return false;
    return is_loadable_ && (reading.strips < 4 || rows <= fitting_);
  }

  const Strided& from_;
  const int64_t size_, width_, pitch_;
  const bool is_loadable_;
  const int fitting_;  // more rows than this evict each other from the first-level cache, as they share few of its sets
  Scratch copies_;
  RowStarts starts_;
};

// A number for each row of a group, in that row's lanes. A whole vector must be readable.
template <int G, class V = Vec>
ATTNPASS_INLINE V by_row(const void* numbers) {
  const V x = load<V>(numbers);
  return mapped<[](int lane) { return lane % G; }>(x, x);
}

// Likewise for each of a vector's keys.
template <int G>
ATTNPASS_INLINE UintVec by_key(const void* numbers) {
  const UintVec x = load<UintVec>(numbers);
  return mapped<[](int lane) { return lane / G; }>(x, x);
}

// Turns G vectors, each along one row, into as many that hold each `Run` neighbours of all rows in turn.
template <int G, int Run = 1>
ATTNPASS_INLINE void interleave(Vec (&x)[G]) {
  if constexpr (G == 4 && 4 * Run == kLanes) {
    // A square of runs. Its first step stays within halves of a vector, which is cheaper.
    constexpr auto kEven = [](int lane) { return lane / Run % 2 ? kLanes + lane - Run : lane; };
    constexpr auto kOdd = [](int lane) { return lane / Run % 2 ? kLanes + lane : lane + Run; };
    constexpr auto kFirst = [](int lane) { return lane < kLanes / 2 ? lane : lane + kLanes / 2; };
    constexpr auto kSecond = [](int lane) { return lane < kLanes / 2 ? lane + kLanes / 2 : lane + kLanes; };
    const Vec a = mapped<kEven>(x[0], x[1]), b = mapped<kOdd>(x[0], x[1]), c = mapped<kEven>(x[2], x[3]), d = mapped<kOdd>(x[2], x[3]);
    x[0] = mapped<kFirst>(a, c), x[1] = mapped<kFirst>(b, d), x[2] = mapped<kSecond>(a, c), x[3] = mapped<kSecond>(b, d);
  } else {
    ATTNPASS_UNROLL
    for (int round = 1; round < G; round *= 2) {
      Vec zipped[G];
      ATTNPASS_UNROLL
      for (int i = 0; i < G / 2; ++i) rejoin<Run>(zipped[2 * i] = x[i], zipped[2 * i + 1] = x[i + G / 2]);
      ATTNPASS_UNROLL
      for (int i = 0; i < G; ++i) x[i] = zipped[i];
    }
  }
}

}  // namespace attnpass
