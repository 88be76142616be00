// A generation's rows in the paged cache, and the steps that take them to their next logits, all at once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/generation_memory.hpp"
#include "engine/generation_plan.hpp"
#include "engine/kv_cache.hpp"
#include "engine/model.hpp"
#include "engine/op_call.hpp"
#include "engine/page_pool.hpp"
#include "engine/step_inputs.hpp"

namespace opsmith::engine {

// Optional outputs of a step that makes logits.
struct States {
  void* hidden = nullptr;        // [tokens, width], after the final norm
  void* block_inputs = nullptr;  // [layers, tokens, width], in the model's type
  Type hidden_type = Type::kFloat32;
};

// The plan's rows come first, and then their negative prompts'.
class LockstepBatch {
 public:
  LockstepBatch(const Model& model, const GenerationPlan& plan, GenerationMemory& memory);

  // Queues all but the last step of the prompts, and returns how many tokens of each row are left for that one.
  std::vector<int64_t> start_prefill(const OpCaller& op);
  void finish_prefill(const OpCaller& op, const States& states);

  // Queues a step of one token for each of `rows`. A token is an id, or -1 - i for previous[i]. The step before the
  // last one must have ended.
  // With `parents`, int32 on the device, each row continues the past of the one named there. Call `inherit` before the
  // next step; until then `pages` gives the rows as they were.
  void decode(const OpCaller& op, std::span<const int64_t> rows, std::span<const int32_t> tokens,
              const TensorView& previous, const std::optional<TensorView>& parents, const States& states);
  void inherit(std::span<const int32_t> parents);

  // Frees the row's pages.
  void drop(int64_t row);

  const KvCache& cache() const { return cache_; }
  const std::vector<PageId>& pages(int64_t row) const { return rows_[row].pages; }
  int64_t size() const { return std::ssize(rows_); }
  // Indexed by the path that the op returned.
  const std::vector<int64_t>& steps() const { return steps_; }

 private:
  struct Row {
    const Prompt* prompt = nullptr;
    std::vector<PageId> pages{};
    int64_t computed = 0;
    int64_t released = 0;  // so many pages have left the sliding window
  };
  // A row's next tokens.
  struct Chunk {
    int64_t row = 0;
    int64_t count = 0;
  };
  struct Launch {
    std::vector<Chunk> chunks{};
    bool makes_logits = true;
    States states{};
    std::span<const int32_t> tokens{};  // of a decoding step, as are the next two
    std::optional<TensorView> previous{};
    std::optional<TensorView> parents{};
  };
  struct Inputs;

  void prefill_up_to(const OpCaller& op, std::span<const int64_t> ends, int64_t left_over);
  void take_pages(int64_t count, std::vector<PageId>& pages);
  void launch(const OpCaller& op, const Launch& step);
  void write(const Launch& step, const Inputs& inputs, std::byte* buffer) const;
  runtime::Buffer gather_embeddings(const Launch& step, int64_t tokens);
  void advance(const Chunk& chunk);

  const Model& model_;
  const GenerationPlan& plan_;
  GenerationMemory& memory_;
  EngineOptions options_;
  KvCache cache_;
  PagePool pool_;
  std::vector<Row> rows_;
  std::vector<PageId> own_pages_;  // of a step with parents: each row's last page
  size_t launches_ = 0;
  std::vector<int64_t> steps_;
};

}  // namespace opsmith::engine
