// The attention operators. Their schemas and fake kernels are in ops.py.
#include <torch/library.h>

#include "backward.h"
#include "forward.h"
#include "plan_op.h"

namespace attnpass {
namespace {

// The same bits as Flag in lowering/planned.py.
enum Flag : int64_t {
  kHiddenAddsScore = 1,
  kHiddenAddsBias = 2,
  kEmptyIsNan = 4,
  kBiasByDistance = 8,
  kBFloat16Scores = 16,
  kFloat16Scores = 32,
  kTokenMajor = 64,
  kWideOutput = 256,
};

// A bias by distance holds one entry per value of query - key, from the lowest up.
Strided bias_view(const Tensor& bias, const Problem& p, int64_t flags) {
  dtype_of(bias.scalar_type());
  if (!(flags & kBiasByDistance)) return view("the bias", bias, {p.batches, p.heads, p.queries, p.keys}, true);
  Strided result = view("the bias", bias, {p.batches, p.heads, 1, p.queries + p.keys - 1}, true);
  result.data = static_cast<char*>(result.data) + (p.keys - 1) * result.column_stride * bias.element_size();
  result.row_stride = result.column_stride;
  result.column_stride = -result.column_stride;
  return result;
}

Problem checked_problem(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& bias,
                        const MaybeTensor& sinks, const MaybeTensor& plan, const MaybeTensor& seed, double scale,
                        double softcap, double fill, double dropout, int64_t flags) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "attnpass: Q, K and V must have four dimensions");
  Problem p{query.size(0), query.size(1), key.size(1), query.size(2), key.size(2), query.size(3), value.size(3)};
  TORCH_CHECK(p.kv_heads > 0 && p.heads % p.kv_heads == 0, "attnpass: ", p.heads, " query heads cannot share ",
              p.kv_heads, " key heads");
  TORCH_CHECK(p.keys > 0 && p.key_size > 0 && p.value_size > 0, "attnpass: K and V must not be empty");
  TORCH_CHECK(p.queries <= kMaxLength && p.keys <= kMaxLength, "attnpass: lengths must be at most ", kMaxLength);
  TORCH_CHECK(softcap >= 0 && dropout >= 0 && dropout <= 1, "attnpass: softcap or dropout is out of range");
  const at::ScalarType type = query.scalar_type();
  dtype_of(type);
  p.score_dtype = flags & kBFloat16Scores ? Dtype::kBFloat16 : flags & kFloat16Scores ? Dtype::kFloat16 : Dtype::kFloat32;
  p.query = view("Q", query, query.sizes());
  p.key = view("K", typed("K", key, type), {p.batches, p.kv_heads, p.keys, p.key_size});
  p.value = view("V", typed("V", value, type), {p.batches, p.kv_heads, p.keys, p.value_size});
  if (given(plan)) p.plan = checked_plan(*plan, p.batches, p.heads, p.queries, p.keys);
  TORCH_CHECK(given(bias) == (p.plan && p.plan.header().summary.size()) || !query.numel(),
              "attnpass: the plan must be made from the same bias");
  if (given(bias)) p.bias = bias_view(*bias, p, flags);
  if (given(sinks)) p.sinks = view("sinks", typed("sinks", *sinks, at::kFloat), {p.batches, p.heads, p.queries, 1}, true);
  TORCH_CHECK(given(seed) || dropout == 0, "attnpass: dropout needs a seed");
  if (given(seed)) p.seed = *static_cast<const int64_t*>(view("the seed", typed("the seed", *seed, at::kLong), {1}).data);
  p.scale = scale, p.softcap = softcap, p.fill = fill, p.dropout = dropout;
  p.hidden_adds_score = flags & kHiddenAddsScore;
  p.hidden_adds_bias = flags & kHiddenAddsBias;
  p.empty_is_nan = flags & kEmptyIsNan;
  return p;
}

double cost_of(const Problem& p) {
  return double(p.batches) * p.heads * std::max<int64_t>(p.queries, 4) * p.keys * (p.key_size + p.value_size);
}

Strided row_view(const char* name, const Tensor& rows, const Problem& p) {
  TORCH_CHECK(rows.is_contiguous(), "attnpass: ", name, " must be contiguous");
  return view(name, typed(name, rows, at::kFloat), {p.batches, p.heads, p.queries});
}

Tensor empty_rows(const Problem& p) { return at::empty({p.batches, p.heads, p.queries}, at::kFloat); }

at::ScalarType output_type(const Tensor& query, int64_t flags) { return flags & kWideOutput ? at::kFloat : query.scalar_type(); }

Tensor empty_heads(const Problem& p, int64_t size, at::ScalarType type, int64_t flags) {
  if (flags & kTokenMajor) return at::empty({p.batches, p.queries, p.heads, size}, type).transpose(1, 2);
  return at::empty({p.batches, p.heads, p.queries, size}, type);
}

std::tuple<Tensor, Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                          const MaybeTensor& bias, const MaybeTensor& sinks, const MaybeTensor& plan,
                                          const MaybeTensor& seed, double scale, double softcap, double fill,
                                          double dropout, int64_t flags) {
  Problem p = checked_problem(query, key, value, bias, sinks, plan, seed, scale, softcap, fill, dropout, flags);
  const Tensor out = empty_heads(p, p.value_size, output_type(query, flags), flags);
  const Tensor row_max = empty_rows(p), row_log_sum = empty_rows(p);
  p.out = view("out", out, out.sizes());
  p.row_max = row_view("row_max", row_max, p);
  p.row_log_sum = row_view("row_log_sum", row_log_sum, p);
  const int64_t blocks = p.blocks();
  run_tasks(p.batches * p.heads * blocks, cost_of(p), [&] {
    // Later blocks first: under a causal mask the cheap ones then even out the finish.
    return [&, forward = Forward(p)](int64_t task) mutable {
      forward.run(task / blocks / p.heads, task / blocks % p.heads, blocks - 1 - task % blocks);
    };
  });
  return {out, row_max, row_log_sum};
}

// Returns the gradients of Q, K, V and the bias, and Gradients::row_dot.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attend_backward(
    const Tensor& grad_out, const MaybeTensor& grad_lse, const Tensor& out, const Tensor& row_max,
    const Tensor& row_log_sum, bool wants_bias, const Tensor& query, const Tensor& key, const Tensor& value,
    const MaybeTensor& bias, const MaybeTensor& sinks, const MaybeTensor& plan, const MaybeTensor& seed, double scale,
    double softcap, double fill, double dropout, int64_t flags) {
  Problem p = checked_problem(query, key, value, bias, sinks, plan, seed, scale, softcap, fill, dropout, flags);
  const at::ScalarType type = query.scalar_type();
  p.out = view("out", typed("out", out, output_type(query, flags)), {p.batches, p.heads, p.queries, p.value_size});
  p.row_max = row_view("row_max", row_max, p);
  p.row_log_sum = row_view("row_log_sum", row_log_sum, p);
  TORCH_CHECK(given(bias) || !wants_bias, "attnpass: there is no bias to differentiate");

  // With fewer key heads than threads, each head's blocks are dealt into shares with sums of their own.
  const int64_t owners = p.batches * p.kv_heads, group = p.heads / p.kv_heads, blocks = p.blocks();
  const int64_t wanted = wants_bias || !owners ? 1 : ceil_div(thread_count(), owners);
  const int64_t shares = std::max<int64_t>(1, std::min({wanted, group * blocks, int64_t{16}}));
  const Tensor grad_query = empty_heads(p, p.key_size, type, flags), row_dot = empty_rows(p);
  const Tensor grad_key = at::empty({shares * p.batches, p.kv_heads, p.keys, p.key_size}, at::kFloat);
  const Tensor grad_value = at::empty({shares * p.batches, p.kv_heads, p.keys, p.value_size}, at::kFloat);
  const Tensor grad_bias =
      wants_bias ? at::zeros({p.batches, p.heads, bias->size(2), bias->size(3)}, at::kFloat) : at::empty({0}, at::kFloat);
  Gradients grad;
  grad.out = view("grad_out", typed("grad_out", grad_out, out.scalar_type()), out.sizes());
  if (given(grad_lse)) grad.log_sum_exp = row_view("grad_lse", *grad_lse, p);
  grad.query = view("grad_query", grad_query, grad_query.sizes());
  grad.key = view("grad_key", grad_key, grad_key.sizes());
  grad.value = view("grad_value", grad_value, grad_value.sizes());
  if (wants_bias) grad.bias = bias_view(grad_bias, p, flags);
  grad.row_dot = row_view("row_dot", row_dot, p);
  run_tasks(owners * shares, cost_of(p), [&] {
    return [&, backward = Backward(p, grad)](int64_t task) mutable {
      const int64_t share = task % shares, b = task / shares / p.kv_heads, kv_head = task / shares % p.kv_heads;
      backward.clear(share * p.batches + b, kv_head);
      for (int64_t item = share; item < group * blocks; item += shares) {
        backward.run(b, kv_head * group + item / blocks, item % blocks, share * p.batches + b);
      }
    };
  });
  auto summed = [&](const Tensor& sums) { return (shares == 1 ? sums : sums.unflatten(0, {shares, -1}).sum(0)).to(type); };
  return {grad_query, summed(grad_key), summed(grad_value), grad_bias, row_dot};
}

}  // namespace

// A plan without a mask has no tensor to dispatch on. It checks its operands' device itself.
TORCH_LIBRARY_IMPL(attnpass, CompositeExplicitAutograd, library) { library.impl("plan", plan); }

TORCH_LIBRARY_IMPL(attnpass, CPU, library) {
  library.impl("attend", attend);
  library.impl("attend_differentiable", attend);
  library.impl("attend_backward", attend_backward);
}

}  // namespace attnpass
