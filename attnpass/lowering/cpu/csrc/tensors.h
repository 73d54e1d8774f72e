// The bridge to torch: tensors as Strided views, and torch's threads.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <vector>

#include "strided.h"

namespace attnpass {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kMaxLength = 1 << 24;  // the same limit as MAX_LENGTH in flash.py

inline bool given(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

inline Dtype dtype_of(at::ScalarType type) {
  TORCH_CHECK(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf,
              "attnpass: expected float32, bfloat16 or float16, got ", type);
  return type == at::kFloat ? Dtype::kFloat32 : type == at::kHalf ? Dtype::kFloat16 : Dtype::kBFloat16;
}

// Checks that each size is the expected one or, where the tensor may broadcast, 1.
inline Strided view(const char* name, const Tensor& tensor, at::IntArrayRef sizes, bool broadcasts = false) {
  TORCH_CHECK(tensor.is_cpu() && tensor.layout() == at::kStrided, "attnpass: ", name, " must be a dense CPU tensor");
  bool fits = tensor.dim() == int64_t(sizes.size());
  int64_t strides[4] = {};
  for (size_t i = 0; fits && i < sizes.size(); ++i) {
    fits = tensor.size(i) == sizes[i] || (broadcasts && tensor.size(i) == 1);
    strides[i] = tensor.size(i) == 1 ? 0 : tensor.stride(i);
  }
  TORCH_CHECK(fits, "attnpass: ", name, " has shape ", tensor.sizes(), ", which does not fit ", sizes);
  const Dtype dtype = tensor.is_floating_point() ? dtype_of(tensor.scalar_type()) : Dtype::kFloat32;
  return {const_cast<void*>(tensor.const_data_ptr()), dtype, strides[0], strides[1], strides[2], strides[3]};
}

inline const Tensor& typed(const char* name, const Tensor& tensor, at::ScalarType type) {
  TORCH_CHECK(tensor.scalar_type() == type, "attnpass: ", name, " must be ", type, ", got ", tensor.scalar_type());
  return tensor;
}

inline int64_t thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return threads;
}

// Each thread makes one worker and calls it on a run of tasks of its own, which tend to share a head. It then
// helps with the other runs, because masked blocks differ widely in cost.
// `cost` is roughly the number of multiply-adds; a small job is not worth waking a thread for.
template <class MakeWorker>
void run_tasks(int64_t tasks, double cost, MakeWorker make_worker) {
  if (tasks == 0) return;
  const int64_t threads = cost < 1e5 ? 1 : std::min(tasks, thread_count());
  // Taking a task waits for all stores before it, so tiny ones are taken several at a time.
  const int64_t grain = std::clamp<int64_t>(1e6 * tasks / (cost + 1), 1, ceil_div(tasks, 32 * threads));
  struct alignas(64) Counter : std::atomic<int64_t> {};
  std::vector<Counter> taken(threads);
  auto drain = [&](int64_t own) {
    auto worker = make_worker();
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t run = (own + turn) % threads, first = tasks * run / threads, last = tasks * (run + 1) / threads;
      for (int64_t task; (task = first + taken[run].fetch_add(grain, std::memory_order_relaxed)) < last;) {
        for (const int64_t end = std::min(task + grain, last); task < end; ++task) worker(task);
      }
    }
  };
  if (threads == 1) return drain(0);
  auto call = [](int64_t own, int64_t, void* body) { (*static_cast<decltype(drain)*>(body))(own); };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, call, &drain) == 0, "attnpass: a worker thread failed");
}

}  // namespace attnpass
