#include "engine/options.hpp"

#include <bit>
#include <string>

#include "runtime/call_error.hpp"

namespace opsmith::engine {

EngineOptions with_defaults(EngineOptions options, int64_t width, OpsmithDevice device) {
  // On the CPU, larger steps would be little faster, and their buffers would be large beside a small model.
  const bool on_cpu = device.type == OPSMITH_DEVICE_CPU;
  const int64_t cpu_sequences = width < 1024 ? 32 : 64;
  options.max_step_tokens = options.max_step_tokens.value_or(on_cpu ? 512 : 4096);
  options.max_sequences = options.max_sequences.value_or(on_cpu ? cpu_sequences : 256);
  options.page_size = options.page_size.value_or(on_cpu ? 16 : 32);
  options.runs_ahead = options.runs_ahead.value_or(!on_cpu);

  const auto require_positive = [](const std::string& name, std::optional<int64_t> value) {
    if (value.value_or(1) < 1) runtime::refuse(name + " must be at least 1, but is " + std::to_string(*value));
  };
  require_positive("the KV cache's size in bytes", options.kv_cache_bytes);
  require_positive("max_step_tokens", options.max_step_tokens);
  require_positive("max_sequences", options.max_sequences);
  if (const int64_t size = *options.page_size;
      size < 16 || size > 65536 || !std::has_single_bit(static_cast<uint64_t>(size))) {
    runtime::refuse("page_size must be a power of two from 16 to 65536, but is " + std::to_string(size));
  }
  return options;
}

}  // namespace opsmith::engine
