// What each back end provides for FastGen's functions, beside the engine's jobs.
#pragma once

#include "fastgen/elementwise.hpp"
#include "opsmith/op.hpp"

namespace opsmith::inference::fastgen {

// The rectangle is not empty.
void for_each_element(const Context& context, int64_t rows, int64_t columns, const Elementwise& job);

// Whether a Projection takes its input in a model's own type, and not only as float32.
bool takes_inputs(const Context& context, const Linear& linear, int64_t tokens, Type type);

// In floats, for the next two.
int64_t attention_workspace(const Heads& heads);

// The two halves of an Attention job. The first fills RoPE's table if the job has one, rotates the queries in place and
// appends the keys and values.
void append_only(const Context& context, const RopeTable& rope, const Attention& job, const Batch& batch,
                 float* workspace);
// The second finds every key in the cache. The job's `qkv` and `out` are float32 room for it to use.
void attend_only(const Context& context, const Rows& queries, const Attention& job, const Batch& batch, Floats out,
                 float* workspace);

}  // namespace opsmith::inference::fastgen
