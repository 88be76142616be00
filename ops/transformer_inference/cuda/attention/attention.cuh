// Runs an Attention job on the kernels that its plan names.
#pragma once

#include <optional>

#include "common/launch.cuh"
#include "cuda/attention/plan.hpp"

namespace opsmith::inference {

// The part of a step's workspace that attention uses. The batches are read from device memory, so that one graph serves
// every length, page table, cache and mask.
struct AttentionState {
  Batch* batches;
  uint32_t* arrivals;  // kMaxSplitBlocks counters, zero between kernels
  float* records;      // split_record_floats
};

// The products around attention have all of a multiprocessor's cache as shared memory, and changing that takes time.
inline constexpr int kAllShared = 100;

// For the step's first `tokens` tokens.
void launch_decode_attention(const Launcher& launcher, const Attention& job, int64_t tokens, const DecodePlan& plan,
                             const AttentionState& state);
// These two are for the tokens after the decodes.
// With a `query_type`, the first also leaves the queries as the second needs them.
void launch_kv_append(const Launcher& launcher, const Attention& job, const Batch& batch,
                      std::optional<Type> query_type);
void launch_flash_attention(const Launcher& launcher, const Attention& job, const Batch& batch, Type operand_type);
// These two are for all tokens. The job's output is float32.
void launch_unaligned_append(const Launcher& launcher, const Attention& job, const AttentionState& state);
void launch_unaligned_attention(const Launcher& launcher, const Attention& job, const AttentionState& state);

// `batch` is the job's. It is used only for prompts, which no graph holds.
inline void launch_attention(Launcher launcher, const Attention& job, const Batch& batch, const AttentionPlan& plan,
                             const AttentionState& state) {
  if (!plan.is_vectorised) {
    launch_unaligned_append(launcher, job, state);
    return launch_unaligned_attention(launcher, job, state);
  }
  if (plan.decodes == job.tokens) return launch_decode_attention(launcher, job, job.tokens, plan.decode, state);
  if (plan.flash_sequences == 0) {
    launch_kv_append(launcher, job, batch, std::nullopt);
    // The decode kernel loads cached keys before it waits, and here some have only just been stored.
    launcher.may_overlap = false;
    return launch_decode_attention(launcher, job, job.tokens, plan.decode, state);
  }
  if (plan.decodes > 0) launch_decode_attention(launcher, job, plan.decodes, plan.decode, state);
  launch_kv_append(launcher, job, batch, plan.flash_type);
  launch_flash_attention(launcher, job, batch, plan.flash_type);
}

}  // namespace opsmith::inference
