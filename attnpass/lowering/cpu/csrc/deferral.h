// Hands single calls to torch's own kernel, so that no new length needs another graph.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>

#include "scores.h"
#include "tensors.h"

namespace attnpass {

// Nothing is hidden, and there is nothing that torch's kernel lacks.
inline bool is_plain(const Problem& p) {
  const bool has_extras = p.softcap || p.sinks || p.dropout || p.empty_is_nan || p.score_dtype != Dtype::kFloat32;
  const bool fits = p.batches && p.key_size == p.value_size && p.out.dtype == p.query.dtype &&
                    p.query.column_stride == 1 && p.key.column_stride == 1 && p.value.column_stride == 1;
  const bool bias_fits = !p.bias || (p.bias.dtype == p.query.dtype && p.bias.column_stride == 1);
  return !has_extras && fits && bias_fits && (!p.plan || p.plan.hides_nothing());
}

// Calls that torch's kernel has won on a Sapphire Rapids Xeon. Its float32 products are far slower on AMD's processors.
inline bool torch_is_faster(const Problem& p) {
  const bool is_grouped = p.heads != p.kv_heads, is_narrow = p.key_size <= 64;
  if (p.has_few_keys()) return false;
  if (p.uses_unit()) return p.queries == 1 ? is_narrow && !is_grouped : !p.takes_groups() && p.queries <= 32;
  return kLanes == 16 && is_intel() && p.query.dtype == Dtype::kFloat32 && is_grouped && is_narrow && p.queries <= 42 &&
         4 * p.queries > p.key_size;
}

// The output, and each row's log-sum-exp.
inline std::tuple<Tensor, Tensor> by_torch(const Problem& p, const Tensor& query, const Tensor& key, const Tensor& value,
                                           const MaybeTensor& bias) {
  const MaybeTensor mask = p.bias ? MaybeTensor(bias->expand({p.batches, p.heads, p.queries, p.keys})) : std::nullopt;
  return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0., false, mask, p.scale);
}

}  // namespace attnpass
