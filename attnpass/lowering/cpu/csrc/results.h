// Memory for results. Faulting in fresh pages can take several times as long as the attention that fills them, and
// malloc hands large blocks back to the system at once. So the last few are kept, for the next layer or step.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>

#include "strided.h"

namespace attnpass {

#if defined(MADV_HUGEPAGE) && defined(MADV_FREE)
class ResultMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kHugePage) return c10::GetCPUAllocator()->allocate(bytes);
    Block* const block = take(bytes);
    if (!block) return c10::GetCPUAllocator()->allocate(bytes);  // for its message
    c10::profiledCPUMemoryReporter().New(block->data(), bytes);
    return {block->data(), block, give_back, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }

 private:
  static constexpr size_t kHugePage = 2 << 20, kMostKept = 512 << 20;

  // Mapped with a huge page to spare, so that its data can start on one.
  struct Block {
    size_t bytes;
    void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    ~Block() {
      if (mapped != MAP_FAILED) munmap(mapped, bytes + kHugePage);
    }
    void* data() const { return reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(mapped), kHugePage)); }
  };

  static Block* take(size_t bytes) {
    for (std::atomic<Block*>& slot : kept_) {
      Block* const block = slot.exchange(nullptr);
      if (block && block->bytes >= bytes && block->bytes <= bytes + bytes / 4) return block;
      delete slot.exchange(block);  // in case another thread has filled the slot
    }
    auto block = std::unique_ptr<Block>(new Block{bytes});
    if (block->mapped == MAP_FAILED) return nullptr;
    madvise(block->data(), bytes, MADV_HUGEPAGE);
    return block.release();
  }

  // The system may take the pages of a kept block whenever it is short of memory.
  static void give_back(void* context) {
    Block* block = static_cast<Block*>(context);
    c10::profiledCPUMemoryReporter().Delete(block->data());
    if (block->bytes > kMostKept || madvise(block->data(), block->bytes / kHugePage * kHugePage, MADV_FREE)) return delete block;
    for (std::atomic<Block*>& slot : kept_) {
      if (block) block = slot.exchange(block);
    }
    delete block;
    size_t total = 0;
    for (std::atomic<Block*>& slot : kept_) {
      block = slot.exchange(nullptr);
      delete (block && (total += block->bytes) > kMostKept ? block : slot.exchange(block));
    }
  }

  // Newest first. Without a lock, so that a fork cannot inherit a held one.
  static inline std::atomic<Block*> kept_[8];
};

inline at::Tensor new_result(at::IntArrayRef sizes, at::ScalarType type) {
  static ResultMemory& memory = *new ResultMemory;  // tensors may outlive static objects
  return at::detail::empty_generic(sizes, &memory, c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt);
}
#else
inline at::Tensor new_result(at::IntArrayRef sizes, at::ScalarType type) { return at::empty(sizes, type); }
#endif

}  // namespace attnpass
