#include "engine/kv_cache.hpp"

#include <algorithm>
#include <limits>
#include <new>

#include "base/error.hpp"

namespace opsmith::engine {
namespace {

// The limit's addresses are reserved at once, so it must stay far below the address space.
constexpr int64_t kMaxCacheBytes = int64_t{1} << 40;

// A GPU keeps some memory for a step's buffers, and the CPU much for other programs.
int64_t default_cache_bytes(runtime::Allocator& allocator, OpsmithDevice device) {
  const auto available = static_cast<int64_t>(std::min<uint64_t>(allocator.available(), kMaxCacheBytes));
  return device.type == OPSMITH_DEVICE_CPU ? available / 2 : available - available / 8;
}

}  // namespace

KvCache::KvCache(const Model& model, runtime::Allocator& allocator, runtime::Stream& stream,
                 const EngineOptions& options)
    : model_(model),
      allocator_(allocator),
      stream_(stream),
      page_size_(*options.page_size),
      page_bytes_(model.layers * 2 * model.key_heads * page_size_ * model.head_size * size_of(model.type)) {
  const int64_t bytes =
      options.kv_cache_bytes ? *options.kv_cache_bytes : default_cache_bytes(allocator, stream.device());
  page_limit_ = std::min<int64_t>(std::min(bytes, kMaxCacheBytes) / page_bytes_, std::numeric_limits<int32_t>::max());
}

bool KvCache::grow(int64_t pages) {
  if (pages <= pages_) return true;
  // Mapping a GPU's memory takes a few calls of the driver, so a little is taken ahead.
  const int64_t generous = std::min(pages + pages / 16, page_limit_);
  return resize(generous) || (generous > pages && resize(pages));
}

bool KvCache::resize(int64_t pages) {
  try {
    if (!arena_) arena_ = allocator_.reserve(page_limit_ * page_bytes_);
    data_ = arena_->grow(pages * page_bytes_, stream_);
    pages_ = pages;
    return true;
  } catch (const Error& error) {
    failure_ = error.what();
  } catch (const std::bad_alloc&) {
    failure_ = "out of memory";
  }
  return false;
}

TensorView KvCache::tensor() const {
  const int64_t head = page_size_ * model_.head_size;
  const int64_t half = model_.key_heads * head;
  return {data_,
          model_.type,
          6,
          {model_.layers, 2, pages_, model_.key_heads, page_size_, model_.head_size},
          {2 * half, half, model_.layers * 2 * half, head, model_.head_size, 1}};
}

}  // namespace opsmith::engine
