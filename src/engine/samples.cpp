#include "engine/samples.hpp"

#include <algorithm>
#include <random>

#include "engine/engine.hpp"
#include "runtime/call_error.hpp"

namespace opsmith::engine {

Samples write_samples(const Model& model, std::shared_ptr<runtime::Allocator> allocator,
                      const runtime::Resources& resources, const StageProgress& progress) {
  // A Hessian wants several tokens for each of its columns. On the CPU, sampling is most of the time to quantize.
  const OpsmithDevice device = model.op->device();
  const int64_t count = std::clamp<int64_t>(model.width / 16, 4, device.type == OPSMITH_DEVICE_CPU ? 32 : 64);
  const int64_t length = std::min({int64_t{256}, std::max<int64_t>(model.width / 2, 2), model.max_length});

  // Most start from a random token, which spreads them over topics. The others start as real prompts may.
  const std::optional<int64_t> bos_token = model.bos_token;
  const bool has_bos = bos_token && *bos_token >= 0 && *bos_token < model.embeddings;
  std::mt19937_64 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed): it is to repeat
  Samples samples;
  std::vector<Request> requests;
  for (int64_t index = 0; index < count; ++index) {
    const auto any = static_cast<int64_t>(random() % static_cast<uint64_t>(model.embeddings));
    samples.push_back({static_cast<int32_t>(has_bos && index % 4 == 0 ? *bos_token : any)});
    requests.push_back(
        {.tokens = samples.back(), .params = {.max_tokens = length - 1, .seed = random(), .ignore_eos = true}});
  }
  if (length == 1) return samples;

  Engine engine(model, std::move(allocator), runtime::Stream(device, resources.stream), {.shares_prefixes = false});
  const std::vector<RequestId> ids = engine.add(std::move(requests));
  for (int64_t done = count; done < count * length;) {
    for (const Output& output : engine.next(ids, resources)) {
      if (!output.token) {
        throw runtime::CallError(output.status == OPSMITH_OK ? OPSMITH_FAILED : output.status,
                                 "the model cannot write its samples for calibration: " + output.error +
                                     "\n  fix: pass samples as calibration, or calibration=False");
      }
      samples[output.request - ids.front()].push_back(*output.token);
      ++done;
    }
    if (progress) progress("Writing samples", done, count * length);
  }
  return samples;
}

}  // namespace opsmith::engine
