// How a call is cut into tasks, so that many threads get even shares of a batch of one.
#pragma once

#include <numeric>

#include "groups.h"

namespace attnpass {

// An item is one block of queries in one head or, if there are few queries, all of them in some heads that share K and V.
struct Items {
  explicit Items(const Problem& p) : blocks(p.blocks()), sharing(p.heads / p.kv_heads) {
    if (sharing <= 1 || !p.takes_groups() || 2 * p.queries > kMostRows || (p.plan && !p.plan.is_alike_in_all_heads())) return;
    heads = ceil_div(sharing, ceil_div(sharing, kMostRows / std::max<int64_t>(p.queries, 1)));
  }

  int64_t per_kv_head() const { return ceil_div(sharing, heads) * blocks; }

  // Later blocks come first: under a causal mask the cheap ones then even out the finish.
  Rows rows(const Problem& p, int64_t b, int64_t kv_head, int64_t item) const {
    const int64_t first = item / blocks * heads, query = (blocks - 1 - item % blocks) * kBlock;
    return {b, kv_head * sharing + first, query, int(std::min(heads, sharing - first)), int(std::min<int64_t>(kBlock, p.queries - query))};
  }

  int64_t blocks, sharing, heads = 1;  // of the heads that are `sharing` K and V, an item has `heads`
};

// A task of the forward pass is an item. With few keys it is the items of some neighbouring heads, which share their set-up.
class ForwardTasks {
 public:
  explicit ForwardTasks(const Problem& p) : p_(p), items_(p) {
    if (!p.has_few_keys() || !p.heads || (items_.heads != 1 && items_.heads != items_.sharing)) return;
    constexpr int64_t kElements = 16384;  // roughly, in Q, K, V and the output; the next task's are fetched meanwhile
    const int64_t per_item = (items_.heads * std::min<int64_t>(p.queries, kBlock) + p.keys) * (p.key_size + p.value_size);
    const int64_t abreast = p.heads / items_.heads, all = p.batches * items_.blocks * abreast;
    spans_ = ceil_div(abreast, std::max<int64_t>(std::min(kElements / per_item, all / (8 * p.threads)), 1));
    span_heads_ = ceil_div(abreast, spans_) * items_.heads, spans_ = ceil_div(p.heads, span_heads_);
  }

  int64_t count() const { return p_.batches * (spans_ ? items_.blocks * spans_ : p_.kv_heads * items_.per_kv_head()); }

  // A thread stays with a head while it has K and V to reuse. With few keys it goes through Q as that lies in memory.
  Rows operator[](int64_t task) const {
    if (!spans_) {
      const int64_t owner = task / items_.per_kv_head();
      return items_.rows(p_, owner / p_.kv_heads, owner % p_.kv_heads, task % items_.per_kv_head());
    }
    const int64_t head = task % spans_ * span_heads_, query = task / spans_ % items_.blocks * kBlock;
    return {task / spans_ / items_.blocks, head, query, int(std::min(span_heads_, p_.heads - head)),
            int(std::min<int64_t>(kBlock, p_.queries - query))};
  }

 private:
  const Problem& p_;
  const Items items_;
  int64_t spans_ = 0, span_heads_ = 0;
};

// Into how many shares the keys of each of `tasks` tasks are cut.
inline int64_t key_shares(const Problem& p, int64_t tasks, int64_t threads) {
  if (tasks == 0 || tasks % threads == 0 || tasks >= 8 * threads) return 1;
  return std::clamp<int64_t>(threads / std::gcd(tasks, threads), 1, std::max<int64_t>(p.keys / (2 * KeyShare::kRun), 1));
}

inline int64_t forward_key_shares(const Problem& p, int64_t threads) {
  if (p.queries > kBlock || !p.takes_groups()) return 1;
  return key_shares(p, p.batches * p.kv_heads * Items(p).per_kv_head(), threads);
}

// Each share of a key head's items has sums of its own for K and V, and each share of its keys has its own for Q.
struct BackwardShares {
  int64_t items = 1, keys = 1;

  // `owns_bias` says whether shares of the keys add to separate entries of the bias's gradient.
  BackwardShares(const Problem& p, int64_t threads, bool wants_bias, bool owns_bias) {
    constexpr int64_t kMostCopies = 8;  // bounds the memory of those sums
    const int64_t owners = p.batches * p.kv_heads;
    if (owners == 0 || owners % threads == 0 || owners >= 8 * threads) return;
    const int64_t wanted = threads / std::gcd(owners, threads);
    if (!wants_bias) items = std::clamp<int64_t>(std::min(wanted, Items(p).per_kv_head()), 1, kMostCopies);
    if (!wants_bias || owns_bias) {
      keys = std::min(key_shares(p, owners * items, threads), 2 * kMostCopies * (p.queries < p.keys / 8 ? 8 : 1));
    }
  }

  // Items are dealt back and forth, which evens out a cost that falls from one to the next.
  int64_t share_of(int64_t item) const { return item / items % 2 ? items - 1 - item % items : item % items; }
};

}  // namespace attnpass
