// Memory for results. Faulting in fresh pages can take several times as long as the attention that fills them, and
// malloc hands large blocks back to the system at once. So the last few are kept, for the next layer or step.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <new>

#include "strided.h"

namespace attnpass {

#if defined(MADV_HUGEPAGE) && defined(MADV_FREE)
class ResultMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Block* const block = bytes < kHugePage ? nullptr : take(bytes);
    if (!block) return c10::GetCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block->data(), bytes);
    return {block->data(), block->data(), give_back, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }

 private:
  static constexpr size_t kHugePage = 2 << 20, kMostBytesKept = 512 << 20;
  static constexpr size_t kMostBytesHeld = 64 << 20;  // as much as glibc's malloc may hold back

  // Lies just before its data, which starts on a huge page.
  struct Block {
    void* mapping;
    size_t bytes;
    bool is_offered = false;

    void* data() { return this + 1; }
  };

  static Block* map(size_t bytes) {
    void* const mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    auto* const data = reinterpret_cast<Block*>(round_up(reinterpret_cast<intptr_t>(mapping) + 1, kHugePage));
    madvise(data, bytes, MADV_HUGEPAGE);
    return new (data - 1) Block{mapping, bytes};
  }

  static void unmap(Block* block) {
    if (block) munmap(block->mapping, block->bytes + kHugePage);
  }

  // A block is looked at only while it is out of its slot, which another thread may fill meanwhile.
  static Block* take(size_t bytes) {
    for (std::atomic<Block*>& slot : kept_) {
      Block* const block = slot.exchange(nullptr);
      if (block && block->bytes >= bytes && block->bytes <= bytes + bytes / 4) return block->is_offered = false, block;
      unmap(slot.exchange(block));
    }
    Block* const block = map(bytes);
    for (std::atomic<Block*>& slot : kept_) {
      if (!block) unmap(slot.exchange(nullptr));  // makes room for torch's allocator
    }
    return block;
  }

  // The system may then take the pages whenever it is short of memory. That interrupts all threads, so the newest are held.
  static bool offer(Block* block) {
    return std::exchange(block->is_offered, true) || !madvise(block->data(), block->bytes / kHugePage * kHugePage, MADV_FREE);
  }

  static void give_back(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    Block* block = static_cast<Block*>(data) - 1;
    if (block->bytes > kMostBytesKept) return unmap(block);
    for (std::atomic<Block*>& slot : kept_) {
      if (block) block = slot.exchange(block);
    }
    unmap(block);
    size_t total = 0;
    for (std::atomic<Block*>& slot : kept_) {
      if (!(block = slot.exchange(nullptr))) continue;
      total += block->bytes;
      const bool stays = total <= kMostBytesHeld || (total <= kMostBytesKept && offer(block));
      unmap(stays ? slot.exchange(block) : block);
    }
  }

  // Newest first. There is no lock, so that a fork cannot inherit a held one.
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
