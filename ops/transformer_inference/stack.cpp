#include "stack.hpp"

#include <algorithm>
#include <utility>

namespace opsmith::inference {
namespace {

// Keeps every buffer on its own cache lines, and fit for vector loads.
int64_t padded(int64_t floats) {
  constexpr int64_t kAlignment = 32;
  return ceil_div(floats, kAlignment) * kAlignment;
}

// Offsets from WorkspaceLayout::inner, in floats, for a slice of an expert layer. The shared expert's inner values come
// first.
struct ExpertLayout {
  ExpertLayout(const MlpLayer& mlp, int64_t tokens) {
    const auto next = [&](int64_t floats) { return std::exchange(size, size + padded(floats)); };
    const Experts& experts = mlp.experts;
    const int64_t slot_count = tokens * experts.top_k;
    next(tokens * mlp.down.columns);
    shared = next(tokens * mlp.down.rows);
    shared_gate = next(tokens);
    logits = next(tokens * experts.router.rows);
    weights = next(slot_count);
    slots = next(slot_count);
    slot_tokens = next(slot_count);
    ends = next(2 * experts.router.rows);
    inner = next(slot_count * experts.up.first.outputs());
    rows = next(slot_count * experts.down.first.outputs());
  }

  int64_t shared;
  int64_t shared_gate;
  int64_t logits;
  int64_t weights;
  int64_t slots;
  int64_t slot_tokens;
  int64_t ends;
  int64_t inner;
  int64_t rows;
  int64_t size = 0;
};

int64_t inner_floats(const Stack& stack, int64_t tokens) {
  int64_t most = 0;
  for (const auto& [attention, mlp] : stack.blocks) {
    most = std::max(most, mlp.has_experts() ? ExpertLayout(mlp, slice_tokens(mlp.experts, tokens)).size
                                            : std::min(tokens, kMaxProjectionTokens) * mlp.down.columns);
  }
  return most;
}

// What a token needs at WorkspaceLayout::gathered: its reordered inputs, then one matrix's outputs.
int64_t gathered_floats(const Stack& stack) {
  const auto of_one = [](const Linear& linear) { return linear.input_order == nullptr ? 0 : padded(linear.columns); };
  const auto of_several = [&](const Matrices& matrices) {
    return matrices.are_alike() ? of_one(matrices.parts[0]) : padded(matrices.columns()) + matrices.outputs();
  };
  int64_t most = of_one(stack.head);
  for (const Block& block : stack.blocks)
    for_projections(block, [&](const Matrices& matrices) { most = std::max(most, of_several(matrices)); });
  return most;
}

int64_t rope_floats(const Stack& stack, int64_t tokens) { return padded(tokens * stack.heads().size); }

float rounded_to(Type type, float value) {
  return with_element(type, [&](auto element) { return widen(round_to<decltype(element)>(value)); });
}

int32_t batch_of(const Step& step, const Block& block) {
  return step.batch_count > 1 && block.attention.scoring.window > 0 ? 1 : 0;
}

// Appends the jobs of one step.
class JobList {
 public:
  JobList(const Stack& stack, const Step& step, const StepTypes& types)
      : stack_(stack), step_(step), types_(types), layout_(stack, step.tokens()) {
    constexpr size_t kJobsOfBlock = 5;
    jobs_.reserve(kJobsOfBlock * (stack.blocks.size() + 2));
  }

  std::vector<Job> make() && {
    add_inputs();
    const int64_t count = step_.tokens() * stack_.width();
    for (int64_t layer = 0; layer < stack_.layers(); ++layer) {
      if (step_.block_inputs && !keeps_inputs())
        jobs_.emplace_back(Conversion{residual(layer), step_.block_inputs + layer * count, count});
      add_attention(layer);
      if (layer + 1 == stack_.layers() && narrows_last_mlp()) {
        add_last_rows();
      } else {
        add_mlp(layer, residual(layer + 1), step_.tokens());
      }
    }
    add_outputs();
    if (step_.block_inputs && keeps_inputs())
      jobs_.emplace_back(Conversion{residual(0), step_.block_inputs, stack_.layers() * count});
    return std::move(jobs_);
  }

 private:
  static constexpr Activation kPlain = Activation::kIdentity;

  bool keeps_inputs() const { return step_.tokens() <= kMaxTokensKept; }
  // Of a prompt, only the rows that get logits need the last MLP. A few tokens cost no more than one.
  bool narrows_last_mlp() const {
    return !step_.hidden && !step_.trace && !keeps_inputs() && 2 * step_.row_count <= step_.tokens();
  }
  float* at(int64_t offset) const { return step_.workspace + offset; }
  // The input of block `layer`, from token `first` on.
  float* residual(int64_t layer, int64_t first = 0) const {
    return at(((keeps_inputs() ? layer * step_.tokens() : 0) + first) * stack_.width());
  }

  // Calls body(first, count). The slices are of nearly one size, so that one kernel suits them all.
  template <class Body>
  static void for_slices(int64_t tokens, int64_t most, Body body) {
    const int64_t size = ceil_div(tokens, ceil_div(tokens, most));
    for (int64_t first = 0; first < tokens; first += size) body(first, std::min(size, tokens - first));
  }

  template <class Body>
  static void for_slices(int64_t tokens, Body body) {
    for_slices(tokens, kMaxProjectionTokens, body);
  }

  Type input_type(const Linear& linear, int64_t tokens) const {
    if (linear.input_order != nullptr || step_.trace || exceeds_float16_) return Type::kFloat32;
    return types_.input_of(linear, std::min(tokens, kMaxProjectionTokens));
  }

  void trace(float* BlockTrace::* into, float* from, int64_t width) {
    if (step_.trace) jobs_.emplace_back(Conversion{from, {*step_.trace.*into}, step_.tokens() * width});
  }

  void trace(float* BlockTrace::* into, float* from, const Norm& norm) {
    if (step_.trace) jobs_.emplace_back(Normalization{norm, from, {}, step_.tokens(), {*step_.trace.*into}});
  }

  void add(const Projection& job) { job.matrices.are_alike() ? add_alike(job) : add_one_by_one(job); }

  void add_alike(Projection job) {
    if (const int32_t* order = job.matrices.parts[0].input_order) {
      const int64_t columns = job.matrices.columns();
      float* gathered = at(layout_.gathered);
      jobs_.emplace_back(
          ColumnGather{job.norm, job.x.as<float>(), order, job.tokens, columns, nullptr, gathered, columns});
      job.norm = {};
      job.x = {gathered};
      for (Linear& part : job.matrices.parts) part.input_order = nullptr;
    }
    job.may_round_inputs = is_as_precise(job.matrices.parts[0], step_.type);
    job.exceeds_float16 = exceeds_float16_;
    jobs_.emplace_back(job);
  }

  // A Projection's outputs are contiguous, so each matrix's go to a buffer, and from there to their place.
  void add_one_by_one(const Projection& job) {
    float* outputs = at(layout_.gathered + job.tokens * padded(job.matrices.columns()));
    for (int index = 0; index < job.matrices.count; ++index) {
      const Product part = job.part(index);
      add_alike({Matrices::only(part.linear), job.norm, job.x, job.tokens, part.activation, nullptr, {outputs}});
      jobs_.emplace_back(ColumnGather{
          {}, outputs, nullptr, job.tokens, part.linear.rows, part.factor, part.out.as<float>(), part.out_stride});
    }
  }

  // The end of a layer: out = residual + scale * norm(linear(x)), where the norm is optional.
  void add_to_stream(const Linear& linear, const Norm& norm, Floats x, int64_t tokens, const float* residual,
                     float* out) {
    Projection job{Matrices::only(linear), {}, x, tokens, kPlain, residual, {out}};
    if (!norm.weight) {
      job.scale = stack_.scales.residual;
      return add(job);
    }
    job.residual = nullptr;
    job.out = {at(layout_.qkv)};
    add(job);
    jobs_.emplace_back(NormedResidual{norm, at(layout_.qkv), residual, out, tokens, stack_.scales.residual});
  }

  // Null in a step without RoPE.
  float* rope_table(bool has_window) const {
    if (step_.rope.frequencies == nullptr) return nullptr;
    const bool is_local = has_window && stack_.local_frequencies != nullptr;
    return at(layout_.rope + (is_local ? rope_floats(stack_, step_.tokens()) : 0));
  }

  void add_inputs() {
    Embedding embedding = step_.embedding;
    if (embedding.ids != nullptr) {
      embedding.token_table = stack_.token_table;
      embedding.position_table = stack_.position_table;
    }
    embedding.width = stack_.width();
    embedding.out = residual(0);
    embedding.given_scale = stack_.scales.inputs;
    embedding.table_scale = rounded_to(step_.type, stack_.scales.table) * stack_.scales.inputs;
    jobs_.emplace_back(embedding);
    if (step_.rope.frequencies == nullptr) return;
    RopeTable rope = step_.rope;
    rope.tokens = step_.tokens();
    rope.size = stack_.heads().size;
    rope.unrotated = stack_.heads().unrotated;
    rope.out = rope_table(false);
    jobs_.emplace_back(rope);
    if (stack_.local_frequencies == nullptr) return;
    rope.frequencies = stack_.local_frequencies;
    rope.frequency_stride = 0;
    rope.amplitude = stack_.local_amplitude;
    rope.out = rope_table(true);
    jobs_.emplace_back(rope);
  }

  void add_attention(int64_t layer) {
    const Block& block = stack_.blocks[static_cast<size_t>(layer)];
    const AttentionLayer& attention = block.attention;
    const Heads& heads = attention.heads;
    float* qkv = at(layout_.qkv);
    const Floats attended{at(layout_.attended), input_type(attention.output, step_.tokens())};
    for_slices(step_.tokens(), [&](int64_t first, int64_t count) {
      add({attention.qkv,
           attention.norm,
           {residual(layer, first)},
           count,
           kPlain,
           nullptr,
           {qkv + first * heads.qkv_width()}});
    });
    trace(&BlockTrace::qkv, residual(layer), attention.norm);
    const int32_t batch = batch_of(step_, block);
    const float* rope = rope_table(attention.scoring.window > 0);
    jobs_.emplace_back(
        Attention{qkv, attended, rope, batch, cache_layers_[batch]++, step_.tokens(), heads, attention.scoring});
    for_slices(step_.tokens(), [&](int64_t first, int64_t count) {
      add_to_stream(attention.output, attention.output_norm, attended + first * heads.width(), count,
                    residual(layer, first), residual(layer + 1, first));
    });
    trace(&BlockTrace::output, at(layout_.attended), heads.width());
  }

  Floats inner_of(const MlpLayer& mlp, int64_t tokens) const {
    // The product before must be able to write that type too.
    const Type type = input_type(mlp.down, tokens);
    const bool is_written = mlp.up.are_alike() && input_type(mlp.up.parts[0], tokens) == type;
    return {at(layout_.inner), is_written ? type : Type::kFloat32};
  }

  void add_mlp(int64_t layer, float* rows, int64_t tokens) {
    const MlpLayer& mlp = stack_.blocks[static_cast<size_t>(layer)].mlp;
    if (mlp.has_experts()) return add_expert_layer(mlp, rows, tokens);
    const Floats inner = inner_of(mlp, tokens);
    trace(&BlockTrace::up, rows, mlp.norm);
    for_slices(tokens, [&](int64_t first, int64_t count) {
      float* stream = rows + first * stack_.width();
      add({mlp.up, mlp.norm, {stream}, count, mlp.activation, nullptr, inner});
      add_to_stream(mlp.down, mlp.output_norm, inner, count, stream, stream);
    });
    trace(&BlockTrace::down, at(layout_.inner), mlp.down.columns);
    trace(&BlockTrace::residual, rows, stack_.width());
  }

  void add_expert_layer(const MlpLayer& mlp, float* rows, int64_t tokens) {
    trace(&BlockTrace::up, rows, mlp.norm);
    for_slices(tokens, slice_tokens(mlp.experts, tokens), [&](int64_t first, int64_t count) {
      const ExpertLayout layout(mlp, count);
      float* stream = rows + first * stack_.width();
      WeightedSum sum{.width = stack_.width(), .residual = stream, .out = {stream}};
      if (mlp.down.rows > 0) add_shared_expert(mlp, layout, first, count, sum);
      add_routed_experts(mlp, layout, count, sum);
      jobs_.emplace_back(sum);
    });
    trace(&BlockTrace::residual, rows, stack_.width());
  }

  // These two read the stream that `sum` will update, and give it its terms.
  void add_shared_expert(const MlpLayer& mlp, const ExpertLayout& layout, int64_t first, int64_t tokens,
                         WeightedSum& sum) {
    const Floats inner = inner_of(mlp, tokens);
    float* shared = at(layout_.inner + layout.shared);
    float* gate = at(layout_.inner + layout.shared_gate);
    add({mlp.up, mlp.norm, sum.out, tokens, mlp.activation, nullptr, inner});
    add({Matrices::only(mlp.down), {}, inner, tokens, kPlain, nullptr, {shared}});
    add({Matrices::only(mlp.experts.shared_gate), mlp.norm, sum.out, tokens, kPlain, nullptr, {gate}});
    const int64_t width = mlp.down.columns;
    if (step_.trace)
      jobs_.emplace_back(Conversion{inner.as<float>(), {step_.trace->down + first * width}, tokens * width});
    sum.shared = shared;
    sum.shared_gate = gate;
  }

  void add_routed_experts(const MlpLayer& mlp, const ExpertLayout& layout, int64_t tokens, WeightedSum& sum) {
    const Experts& experts = mlp.experts;
    float* own = at(layout_.inner);
    const Routes routes{tokens,
                        experts.up.experts,
                        experts.top_k,
                        own + layout.weights,
                        reinterpret_cast<int32_t*>(own + layout.slots),
                        reinterpret_cast<int32_t*>(own + layout.slot_tokens),
                        reinterpret_cast<int64_t*>(own + layout.ends)};
    add({Matrices::only(experts.router), mlp.norm, sum.out, tokens, kPlain, nullptr, {own + layout.logits}});
    jobs_.emplace_back(Routing{own + layout.logits, experts.normalizes, routes});

    const ExpertTypes types = types_.outputs_of(experts, tokens);
    const Floats inner{own + layout.inner, types.inner};
    const int64_t slots = tokens * experts.top_k;
    const auto add_grouped = [&](GroupedProjection job) {
      job.ends = routes.ends;
      job.slots = slots;
      job.max_group = tokens;
      job.may_round_inputs = is_as_precise(job.matrices.first.parts[0], step_.type);
      jobs_.emplace_back(job);
    };
    sum.routes = routes;
    sum.rows = {own + layout.rows, types.rows};
    add_grouped({.matrices = experts.up,
                 .norm = mlp.norm,
                 .x = sum.out,
                 .x_rows = tokens,
                 .slot_tokens = routes.slot_tokens,
                 .activation = mlp.activation,
                 .out = inner});
    add_grouped({.matrices = experts.down, .x = inner, .x_rows = slots, .out = sum.rows});
  }

  // They fit behind the head's input, as they are at most half of the tokens.
  float* last_rows() const { return at(layout_.attended + step_.row_count * stack_.width()); }

  void add_last_rows() {
    if (step_.row_count == 0) return;
    jobs_.emplace_back(RowGather{residual(stack_.layers()), step_.rows, last_rows(), step_.row_count, stack_.width()});
    add_mlp(stack_.layers() - 1, last_rows(), step_.row_count);
  }

  void add_outputs() {
    float* last = narrows_last_mlp() ? last_rows() : residual(stack_.layers());
    if (step_.hidden && stack_.final_norm.weight) {
      jobs_.emplace_back(Normalization{stack_.final_norm, last, {}, step_.tokens(), step_.hidden});
    } else if (step_.hidden) {
      jobs_.emplace_back(Conversion{last, step_.hidden, step_.tokens() * stack_.width()});
    }
    if (step_.row_count == 0) return;
    const Floats normed{at(layout_.attended)};
    const int32_t* rows = narrows_last_mlp() ? nullptr : step_.rows;
    jobs_.emplace_back(Normalization{stack_.final_norm, last, {}, step_.row_count, normed, rows});
    for_slices(step_.row_count, [&](int64_t first, int64_t count) {
      add({.matrices = Matrices::only(stack_.head),
           .norm = stack_.head_norm,
           .x = normed + first * stack_.width(),
           .tokens = count,
           .out = step_.logits + first * stack_.head.rows,
           .scale = stack_.scales.logits});
    });
    if (stack_.logit_cap > 0)
      jobs_.emplace_back(SoftCap{step_.logits, step_.row_count * stack_.head.rows, stack_.logit_cap});
    if (step_.sampling) jobs_.emplace_back(*step_.sampling);
  }

  const Stack& stack_;
  const Step& step_;
  const StepTypes& types_;
  WorkspaceLayout layout_;
  bool exceeds_float16_ = step_.type == Type::kFloat16 && has_output_norms(stack_);
  int32_t cache_layers_[Step::kMaxBatches] = {};
  std::vector<Job> jobs_;
};

}  // namespace

bool has_output_norms(const Stack& stack) {
  return std::ranges::any_of(stack.blocks, [](const Block& block) {
    return block.attention.output_norm.weight || block.mlp.output_norm.weight;
  });
}

bool has_experts(const Stack& stack) {
  return std::ranges::any_of(stack.blocks, [](const Block& block) { return block.mlp.has_experts(); });
}

int64_t slice_tokens(const Experts& experts, int64_t tokens) {
  return std::min({tokens, kMaxProjectionTokens, kMaxSliceSlots / experts.top_k});
}

WorkspaceLayout::WorkspaceLayout(const Stack& stack, int64_t tokens)
    : rope(padded(std::max((stack.layers() + 1) * std::min(tokens, kMaxTokensKept), tokens) * stack.width())),
      qkv(rope + (stack.local_frequencies == nullptr ? 1 : 2) * rope_floats(stack, tokens)),
      attended(qkv + padded(tokens * std::max(stack.heads().qkv_width(), stack.width()))),
      inner(attended + padded(tokens * std::max(stack.heads().width(), stack.width()))),
      gathered(inner + padded(inner_floats(stack, tokens))),
      backend(gathered + padded(std::min(tokens, kMaxProjectionTokens) * gathered_floats(stack))) {}

std::vector<Job> jobs_of(const Stack& stack, const Step& step, const StepTypes& types) {
  return JobList(stack, step, types).make();
}

int64_t max_visible(const Stack& stack, const Step& step) {
  int32_t most = 0;
  for (const Block& block : stack.blocks) {
    const Batch& batch = step.batches[batch_of(step, block)];
    most = std::max(most, batch.max_length - batch.first_visible(batch.max_length - 1, block.attention.scoring.window));
  }
  return most;
}

}  // namespace opsmith::inference
