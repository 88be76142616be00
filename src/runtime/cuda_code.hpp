// Keeps a CUDA library in memory after its last call has returned, since queued kernels and captured graphs go on using
// its code.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <set>

#include "os/library.hpp"
#include "runtime/cuda_driver.hpp"

namespace opsmith::runtime {

class CudaCode {
 public:
  // Also unloads the op's other builds that nobody holds and no graph has captured, once their GPUs are idle. So a
  // process that edits and reloads an op keeps one build of it. This is done here, and not when the last holder goes,
  // because a garbage collector can run in the middle of a capture, which waiting for the GPU would spoil.
  static std::shared_ptr<CudaCode> keep(const std::filesystem::path& file, int gpu, const CudaDriver& driver);

  explicit CudaCode(const std::filesystem::path& file) : file_(file), library_(file) {}

  // Call it before each launch, with the GPU current.
  void note_launch(const CudaDriver& driver, void* stream) {
    if (!captured_.load(std::memory_order_relaxed) && driver.is_capturing(stream)) captured_ = true;
  }

 private:
  bool wait_for_its_kernels(const CudaDriver& driver) const;

  std::filesystem::path file_;
  Library library_;
  std::set<int> gpus_;
  std::atomic<bool> captured_ = false;
};

}  // namespace opsmith::runtime
