// Which memory to fetch ahead: the keys of the next step, or the operands and results of the next item.
#pragma once

#include <vector>

#include "groups.h"
#include "lookahead.h"
#include "softmax.h"

namespace attnpass {

// A tensor, and the length of its rows.
struct Fetched {
  const Strided& tensor;
  int64_t size;
};

class Upcoming : public Lookahead {
 public:
  // Q, K and V are always fetched. `passes` counts the products that a score takes part in, in pairs.
  Upcoming(const Problem& p, float passes, std::vector<Fetched> per_query, std::vector<Fetched> per_key)
      : p_(p), work_(passes * (p.key_size + p.value_size) / kLanes), per_query_(std::move(per_query)), per_key_(std::move(per_key)) {
    per_query_.push_back({p.query, p.key_size});
    per_key_.push_back({p.key, p.key_size}), per_key_.push_back({p.value, p.value_size});
  }

  void add_keys(int64_t b, int64_t kv_head, int64_t first, int64_t count, int heads = 1) {
    const Rows keys{b, kv_head, first, heads, int(std::min(count, p_.keys - first))};
    for (const auto& [tensor, size] : per_key_) add_rows(keys, tensor, 0, size);
  }

  void add_queries(const Rows& rows) {
    for (const auto& [tensor, size] : per_query_) add_rows(rows, tensor, 0, size);
  }

  void add_bias(const Rows& rows, int64_t first, int64_t count) { add_rows(rows, p_.bias, first, std::min(count, p_.keys - first)); }

  // Groups fetch during their exponentials too.
  void spread_over(int64_t scores, bool in_groups = true) { start(scores * (work_ + float(in_groups * kExpWork) / kLanes)); }

  // While the items of some heads meet their few keys.
  void after_span(const Rows& rows, const Rows& next) {
    clear();
    add_queries(next);
    const int64_t kv_head = p_.kv_head(next.first_head);
    if (next.b != rows.b || !next.first_query) {
      add_keys(next.b, kv_head, 0, p_.keys, p_.kv_head(next.first_head + next.heads - 1) + 1 - kv_head);
    }
    if (has_strong_bias(rows)) add_bias(next, 0, p_.keys);
    const bool is_masked = p_.plan && *p_.plan.tiles(rows.b, rows.first_head, rows.block()) != kFull;
    spread_over(rows.count() * (p_.keys + 1) * (is_masked ? 2 : 3) / 3);
  }

  // While a block of panels multiplies.
  void after_block(const Rows& rows, const Rows& next) {
    clear();
    add_queries(next);
    if (has_strong_bias(rows)) add_bias(next, 0, p_.keys);
    add_next_head(rows, next);
    if (!p_.plan) return spread_over(rows.queries * p_.keys, false);
    const uint8_t* const tiles = p_.plan.tiles(rows.b, rows.first_head, rows.block());
    const int64_t count = ceil_div(p_.keys, kBlock), keys = std::accumulate(tiles, tiles + count, int64_t{}) * kBlock / kFull;
    // Under a narrow mask each block has a few keys that are new, and little work to hide their first reading.
    if (keys <= kNarrow && next.b == rows.b && next.first_head == rows.first_head) {
      const uint8_t* const next_tiles = p_.plan.tiles(next.b, next.first_head, next.block());
      for (int64_t tile = 0; tile < count; ++tile) {
        if (next_tiles[tile] != kEmpty && tiles[tile] == kEmpty) add_keys(next.b, p_.kv_head(next.first_head), tile * kBlock, kBlock);
      }
    }
    spread_over(rows.queries * std::min(keys, p_.keys), false);
  }

  // While the first block of a long head meets a step's keys, none of which has been read before.
  void after_new_step(const Rows& rows, const Rows& next, KeyWalk& walk) {
    if (p_.keys <= kShort || has_strong_bias(rows)) return;
    clear();
    if (walk.upcoming() < p_.keys) {
      add_keys(rows.b, p_.kv_head(rows.first_head), walk.upcoming(), kStep);
    } else {
      add_queries(next), add_next_head(rows, next);
    }
    spread_over(rows.queries * walk.count, false);
  }

 private:
  static constexpr int64_t kShort = 256, kNarrow = 1024;

  bool has_strong_bias(const Rows& rows) const { return p_.bias && p_.summary(rows.b, rows.first_head, rows.block()).strong_reach != 0.f; }

  void add_next_head(const Rows& rows, const Rows& next) {
    const int64_t kv_head = p_.kv_head(next.first_head);
    if (next.b != rows.b || kv_head != p_.kv_head(rows.first_head)) add_keys(next.b, kv_head, 0, p_.keys <= kShort ? p_.keys : kStep);
  }

  ATTNPASS_INLINE void add_rows(const Rows& rows, const Strided& tensor, int64_t column, int64_t size) {
    const int64_t first = rows.offset(tensor) + column;
    if (rows.heads == 1 || tensor.head_stride == size) return add(tensor, first, rows.queries, tensor.row_stride, rows.heads * size);
    add(tensor, first, rows.count(), rows.queries > 1 ? tensor.row_stride : tensor.head_stride, size);
  }

  const Problem& p_;
  const float work_;
  std::vector<Fetched> per_query_, per_key_;
};

}  // namespace attnpass
