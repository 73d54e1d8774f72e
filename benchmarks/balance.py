"""How evenly the CPU kernel shares a batch of one out over many threads. It counts scores, and times nothing."""

import subprocess

from benchmarks.peak import built

PROBE = r"""
#include <cstdio>
#include <cstdlib>
#include "shares.h"
using namespace attnpass;
int main(int, char** given) {
  const int64_t threads = atol(given[1]), causal = atol(given[2]), backward = atol(given[3]);
  Problem p{1, atol(given[4]), atol(given[5]), atol(given[6]), atol(given[7]), 128, 128};
  const Items items(p);
  const BackwardShares shares(p, threads, false, false);
  auto scores = [&](int64_t item, KeyShare keys) {
    const Rows rows = items.rows(p, 0, 0, item);
    double count = 0;
    for (int64_t key = 0; key < (causal ? rows.first_query + rows.queries : p.keys); ++key) count += keys.has(key);
    return count * rows.count();
  };
  const int64_t key_count = backward ? shares.keys : forward_key_shares(p, threads);
  for (int64_t head = 0; head < p.kv_heads; ++head) {
    for (int64_t task = 0; task < (backward ? shares.items : items.per_kv_head()) * key_count; ++task) {
      double work = 0;
      for (int64_t item = 0; item < items.per_kv_head(); ++item) {
        const bool takes = (backward ? shares.share_of(item) : item) == task / key_count;
        if (takes) work += scores(item, {task % key_count, key_count});
      }
      std::printf("%f\n", work);
    }
  }
}
"""
# (causal, backward, heads, key heads, queries, keys)
CALLS = {
    "decode, 32/8 heads, 32k keys": (0, 0, 32, 8, 1, 32768),
    "decode, 8/1 heads, 32k keys": (0, 0, 8, 1, 1, 32768),
    "causal prefill, 12 heads, 4k": (1, 0, 12, 12, 4096, 4096),
    "causal backward, 12 heads, 4k": (1, 1, 12, 12, 4096, 4096),
    "causal backward, 32/8 heads, 8k": (1, 1, 32, 8, 8192, 8192),
    "causal backward, 8/1 heads, 16k": (1, 1, 8, 1, 16384, 16384),
}


def balance(threads=64):
    """Each task goes to the thread that is free first. An even share would be 100%."""
    with built(PROBE) as program:
        for name, call in CALLS.items():
            tasks = list(map(float, subprocess.check_output([program, *map(str, (threads, *call))]).split()))
            loads = [0.0] * threads
            for work in tasks:
                loads[loads.index(min(loads))] += work
            yield {
                "call": name,
                "tasks": len(tasks),
                f"mean over largest of {threads} shares": f"{sum(loads) / threads / max(loads):.0%}",
            }
