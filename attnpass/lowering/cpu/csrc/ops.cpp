// The attention operators. Their schemas and fake kernels are in ops.py.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "backward.h"
#include "deferral.h"
#include "forward.h"
#include "matrix_unit.h"
#include "plan_op.h"
#include "results.h"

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
  kMergedStatistics = 128,
  kWideOutput = 256,
  kMatrixUnit = 2048,
};

constexpr int kFormatShift = 16;  // FORMAT_SHIFT in lowering/planned.py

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
                        double softcap, std::optional<double> fill, double dropout, int64_t flags) {
  TORCH_CHECK(flags >> kFormatShift == 0, "attnpass: this program's operators have format ", (flags >> kFormatShift) + 1,
              ", and this release reads format 1. Upgrade attnpass, or rewrite the program with this release.");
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
  p.scale = scale, p.softcap = softcap, p.fill = fill.value_or(-kInf), p.dropout = dropout;
  p.hidden_adds_score = flags & kHiddenAddsScore;
  p.hidden_adds_bias = flags & kHiddenAddsBias;
  p.matrix_unit = flags & kMatrixUnit ? brgemm : nullptr;
  p.empty_is_nan = flags & kEmptyIsNan;
  p.has_rough_sums = flags & kBFloat16Scores || dropout;
  p.threads = thread_count();
  return p;
}

double cost_of(const Problem& p) {
  return double(p.batches) * p.heads * std::max<int64_t>(p.queries, 4) * p.keys * (p.key_size + p.value_size);
}

Strided row_view(const char* name, const Tensor& rows, const Problem& p) {
  TORCH_CHECK(rows.is_contiguous(), "attnpass: ", name, " must be contiguous");
  return view(name, typed(name, rows, at::kFloat), {p.batches, p.heads, p.queries});
}

Tensor empty_rows(const Problem& p) { return new_result({p.batches, p.heads, p.queries}, at::kFloat); }

at::ScalarType output_type(const Tensor& query, int64_t flags) { return flags & kWideOutput ? at::kFloat : query.scalar_type(); }

Tensor empty_heads(const Problem& p, int64_t size, at::ScalarType type, int64_t flags) {
  if (flags & kTokenMajor) return new_result({p.batches, p.queries, p.heads, size}, type).transpose(1, 2);
  return new_result({p.batches, p.heads, p.queries, size}, type);
}

template <bool kHasBackward>
std::tuple<Tensor, Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                          const MaybeTensor& bias, const MaybeTensor& sinks, const MaybeTensor& plan,
                                          const MaybeTensor& seed, double scale, double softcap, std::optional<double> fill,
                                          double dropout, int64_t flags) {
  Problem p = checked_problem(query, key, value, bias, sinks, plan, seed, scale, softcap, fill, dropout, flags);
  p.has_rough_sums |= !kHasBackward && flags & kMergedStatistics;  // SDPA returns none of them
  const Tensor out = empty_heads(p, p.value_size, output_type(query, flags), flags);
  const Tensor row_max = empty_rows(p), row_log_sum = empty_rows(p);
  p.out = view("out", out, out.sizes());
  p.row_max = row_view("row_max", row_max, p);
  p.row_log_sum = row_view("row_log_sum", row_log_sum, p);
  // Our backward could not recompute torch's very scores.
  if (!kHasBackward && torch_is_faster(p) && is_plain(p) && !(flags & kBiasByDistance)) {
    const auto [theirs, log_sum_exp] = by_torch(p, query, key, value, bias);
    return {theirs.strides() == out.strides() ? theirs : out.copy_(theirs), row_max.copy_(log_sum_exp), row_log_sum.zero_()};
  }
  const ForwardTasks tasks(p);
  const int64_t count = tasks.count(), shares = forward_key_shares(p, p.threads);
  const int64_t floats = Items(p).heads * p.queries * Forward::floats_per_row(p);
  const Scratch partial(shares > 1 ? count * shares * floats : 0);
  std::vector<std::atomic<int64_t>> done(shares > 1 ? count : 0);
  run_tasks(count * shares, cost_of(p), [&] {
    return [&, forward = Forward(p), lease = MatrixUnitLease{!!p.matrix_unit}, next = Rows{},
            expected = int64_t{-1}](int64_t task) mutable {
      if (shares == 1) {
        const Rows rows = task == expected ? next : tasks[task];
        next = tasks[expected = task + 1];
        return forward.run(rows, next);
      }
      const int64_t item = task / shares;
      const Rows rows = tasks[item];
      forward.run_share(rows, {task % shares, shares}, partial + task * floats);
      if (++done[item] == shares) forward.join(rows, partial + item * shares * floats, shares, floats);
    };
  });
  return {out, row_max, row_log_sum};
}

// Returns the gradients of Q, K, V and the bias, and Gradients::row_dot.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attend_backward(
    const Tensor& grad_out, const MaybeTensor& grad_lse, const Tensor& out, const Tensor& row_max,
    const Tensor& row_log_sum, bool wants_bias, const Tensor& query, const Tensor& key, const Tensor& value,
    const MaybeTensor& bias, const MaybeTensor& sinks, const MaybeTensor& plan, const MaybeTensor& seed, double scale,
    double softcap, std::optional<double> fill, double dropout, int64_t flags) {
  Problem p = checked_problem(query, key, value, bias, sinks, plan, seed, scale, softcap, fill, dropout, flags);
  const at::ScalarType type = query.scalar_type();
  p.out = view("out", typed("out", out, output_type(query, flags)), {p.batches, p.heads, p.queries, p.value_size});
  p.row_max = row_view("row_max", row_max, p);
  p.row_log_sum = row_view("row_log_sum", row_log_sum, p);
  TORCH_CHECK(given(bias) || !wants_bias, "attnpass: there is no bias to differentiate");

  const bool owns_bias = wants_bias && !(flags & kBiasByDistance) && bias->size(3) == p.keys;
  const BackwardShares shares(p, p.threads, wants_bias, owns_bias);
  const Tensor grad_query = empty_heads(p, p.key_size, type, flags), row_dot = empty_rows(p);
  const Tensor query_sums =
      shares.keys == 1 ? grad_query : at::empty({shares.keys * p.batches, p.heads, p.queries, p.key_size}, at::kFloat);
  const at::ScalarType sum_type = shares.items == 1 ? type : at::kFloat;
  const Tensor grad_key = new_result({shares.items * p.batches, p.kv_heads, p.keys, p.key_size}, sum_type);
  const Tensor grad_value = new_result({shares.items * p.batches, p.kv_heads, p.keys, p.value_size}, sum_type);
  const Tensor grad_bias =
      wants_bias ? at::zeros({p.batches, p.heads, bias->size(2), bias->size(3)}, at::kFloat) : at::empty({0}, at::kFloat);
  Gradients grad;
  grad.out = view("grad_out", typed("grad_out", grad_out, out.scalar_type()), out.sizes());
  // Backward must multiply as forward did, or it would not get the same scores.
  const bool lacks_pairs = p.has_pairs() && !grad.out.has_pairs(p.value_size);
  const Tensor paired_grad = lacks_pairs ? empty_heads(p, p.value_size, type, flags).copy_(grad_out) : grad_out;
  grad.out = view("grad_out", paired_grad, out.sizes());
  if (given(grad_lse)) grad.log_sum_exp = row_view("grad_lse", *grad_lse, p);
  grad.query = view("grad_query", query_sums, query_sums.sizes());
  grad.key = view("grad_key", grad_key, grad_key.sizes());
  grad.value = view("grad_value", grad_value, grad_value.sizes());
  if (wants_bias) grad.bias = bias_view(grad_bias, p, flags);
  grad.row_dot = row_view("row_dot", row_dot, p);
  const int64_t per_owner = shares.items * shares.keys;
  run_tasks(p.batches * p.kv_heads * per_owner, cost_of(p), [&] {
    return [&, backward = Backward(p, grad), lease = MatrixUnitLease{!!p.matrix_unit}](int64_t task) mutable {
      const int64_t b = task / per_owner / p.kv_heads, kv_head = task / per_owner % p.kv_heads;
      const int64_t share = task % per_owner / shares.keys;
      Owned owned{share * p.batches + b, grad.query, {task % shares.keys, shares.keys}};
      if (shares.keys > 1) owned.grad_query.data = grad.query.floats(owned.keys.index * p.batches * query_sums.stride(0));
      backward.run(b, kv_head, owned, [&](int64_t item) { return shares.share_of(item) == share; });
    };
  });
  auto summed = [&](const Tensor& sums, int64_t count) { return count == 1 ? sums : sums.unflatten(0, {count, -1}).sum(0); };
  if (shares.keys > 1) grad_query.copy_(summed(query_sums, shares.keys));
  return {grad_query, summed(grad_key, shares.items).to(type), summed(grad_value, shares.items).to(type), grad_bias, row_dot};
}

}  // namespace

// A program that was rewritten for inference must not give a gradient of zero.
TORCH_LIBRARY_IMPL(attnpass, Autograd, library) { library.impl("attend", torch::autograd::autogradNotImplementedFallback()); }

TORCH_LIBRARY_IMPL(attnpass, CPU, library) {
  library.impl("plan", plan);
  // As in graph/operators.py, but without faulting in fresh pages at each step.
  library.impl("snapshot", [](const Tensor& x) { return new_result(x.sizes(), x.scalar_type()).copy_(x); });
  library.impl("attend", attend<false>);
  library.impl("attend_differentiable", attend<true>);
  library.impl("attend_backward", attend_backward);
}

}  // namespace attnpass
