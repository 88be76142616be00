// What one generation leaves for the next: small buffers, and streams to copy them on.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "engine/copy_streams.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

// For one generation at a time.
class GenerationMemory {
 public:
  // A buffer on the device, and with `host` its twin there.
  struct Block {
    runtime::Buffer device;
    runtime::Buffer host;
    int64_t bytes = 0;
  };

  GenerationMemory(std::shared_ptr<runtime::Allocator> allocator, OpsmithDevice device);

  runtime::Allocator& allocator() const { return *allocator_; }
  runtime::Stream& stream() { return stream_; }

  // Later work goes on the caller's cudaStream_t, after all earlier work.
  void use_stream(void* handle);

  // Both lose the contents if the block grows.
  void reserve(Block& block, int64_t bytes) const;
  void reserve_with_twin(Block& block, int64_t bytes) const;

  // As in CopyStreams.
  void upload(const Block& block, int64_t bytes) const;
  runtime::Event download(const Block& block, int64_t bytes) const;

  void wait() const;

  Block workspace;  // of decoding steps, whose CUDA graphs are found by its address
  std::array<Block, 2> step_inputs;
  Block pick_inputs;
  Block picks;

 private:
  std::shared_ptr<runtime::Allocator> allocator_;
  runtime::Stream stream_;
  CopyStreams copies_;
};

}  // namespace opsmith::engine
