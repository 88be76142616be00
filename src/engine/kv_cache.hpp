// The memory behind the page pool. It is page-major, [pages, layers, 2, key_heads, page_size, head_size], so that it
// grows at its end.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "engine/model.hpp"
#include "engine/op_call.hpp"
#include "engine/options.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace opsmith::engine {

class KvCache {
 public:
  KvCache(const Model& model, runtime::Allocator& allocator, runtime::Stream& stream, const EngineOptions& options);

  // Gives memory to at least that many pages, or returns false and keeps the reason. It may move the cache.
  bool grow(int64_t pages);
  const std::string& failure() const { return failure_; }

  // In the op's order of axes.
  TensorView tensor() const;

  int64_t pages() const { return pages_; }
  int64_t page_bytes() const { return page_bytes_; }
  int64_t page_limit() const { return page_limit_; }

 private:
  bool resize(int64_t pages);

  const Model& model_;
  runtime::Allocator& allocator_;
  runtime::Stream& stream_;
  int64_t page_size_;
  int64_t page_bytes_;
  int64_t page_limit_;
  std::unique_ptr<runtime::Arena> arena_;
  std::byte* data_ = nullptr;
  int64_t pages_ = 0;
  std::string failure_;
};

}  // namespace opsmith::engine
