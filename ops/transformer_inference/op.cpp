// The op's table, and the functions that run a single job.
#include "opsmith/op.hpp"

#include "backend.hpp"
#include "buffers.hpp"
#include "description.hpp"
#include "expert_description.hpp"
#include "expert_functions.hpp"
#include "fastgen/functions.hpp"
#include "frames.hpp"
#include "sampler.hpp"
#include "searcher.hpp"
#include "steps.hpp"

namespace opsmith::inference {
namespace {

Projection product_of(const Tensor& x, const Linear& linear, const Tensor& out) {
  require(x.size(-1) == linear.columns && out.size(-1) == linear.rows, "the matrix takes rows of ", linear.columns,
          " to rows of ", linear.rows, ", but x and out have rows of ", x.size(-1), " and ", out.size(-1));
  require(linear.input_order == nullptr, "matrix must have no input order: gather the columns of x instead");
  Projection job;
  job.may_round_inputs = is_as_precise(linear, out.type());
  job.matrices = Matrices::only(linear);
  job.x = floats_of(x.has_type(Type::kFloat32));
  job.out = floats_of(out);
  job.tokens = x.count() / linear.columns;
  require(out.count() == job.tokens * linear.rows, "out must have as many rows as x");
  require(job.tokens <= kLargestAxis, "x has too many rows");
  if (job.tokens == 0) return job;
  require_apart(out, x);
  require(are_apart(out, linear.weight.data, linear.rows * linear.row_bytes()), "out must not overlap weight");
  return job;
}

int64_t architecture(const Context& context, const Tensor& /*on_device*/) { return architecture_of(context); }

void multiply(const Context& context, const Tensor& x, const Part<Linear>& matrix, const Tensor& out) {
  const Projection job = product_of(x, matrix.on(context), out);
  if (job.tokens > 0) run(context, job, nullptr);
}

int64_t gemm_workspace_size(const Context& context, const Part<Linear>& matrix, int64_t tokens) {
  require(tokens >= 0 && tokens <= kLargestAxis, "tokens must be from 0 to ", kLargestAxis, ", but is ", tokens);
  return tokens == 0 ? 0 : backend_workspace(Matrices::only(matrix.on(context)), tokens);
}

void multiply_many(const Context& context, const Tensor& x, const Part<Linear>& matrix, const Tensor& out,
                   const Tensor& workspace) {
  const Projection job = product_of(x, matrix.on(context), out);
  float* room = workspace_of(workspace, gemm_workspace_size(context, matrix, job.tokens));
  if (job.tokens == 0) return;
  require_apart(workspace, x);
  require_apart(workspace, out);
  run(context, job, room);
}

void add_norm(const Context& context, const Part<Norm>& norm, const Tensor& residual, const Tensor& delta,
              const Tensor& out) {
  const Norm& weights = norm.on(context);
  require(residual.size(-1) == weights.width, "residual must have the norm's width, ", weights.width);
  if (delta) delta.has_shape_of(residual);
  const Normalization job{weights, residual.has_type(Type::kFloat32).is_contiguous().data<float>(), floats_of(delta),
                          residual.count() / weights.width, floats_of(out.has_shape_of(residual))};
  require(job.tokens <= kLargestAxis, "residual has too many rows");
  if (job.tokens == 0) return;
  require_apart(out, residual);
  run(context, job);
}

}  // namespace
}  // namespace opsmith::inference

namespace op = opsmith::inference;
namespace fastgen = op::fastgen;
using opsmith::function;

OPSMITH_OP(
    function<op::layer_norm>("layer_norm", "(Tensor weight, Tensor bias, float epsilon) -> Handle"),
    function<op::rms_norm>("rms_norm", "(Tensor weight, float epsilon) -> Handle"),
    function<op::offset_rms_norm>("offset_rms_norm", "(Tensor weight, float epsilon) -> Handle"),
    function<op::matrix>("matrix", "(Tensor weight, Tensor? bias) -> Handle"),
    function<op::quantized_matrix>("quantized_matrix",
                                   "(str format, Tensor codes, Tensor scales, int columns, Tensor? bias) -> Handle"),
    function<op::reordered>("reordered", "(Handle matrix, Tensor input_order) -> Handle"),
    function<op::rows_of>("rows_of", "(Handle matrix, int first, int count) -> Handle"),
    function<op::attention_of>("attention_of",
                               "(Handle norm, Handle[] qkv, Handle output, Handle[] head_norms, int heads, "
                               "int key_heads, float scale, int window) -> Handle"),
    function<op::mlp_of>("mlp_of", "(Handle norm, Handle[] up, Handle down, str activation) -> Handle"),
    function<op::partly_rotated>("partly_rotated", "(Handle attention, int rotated) -> Handle"),
    function<op::normed_attention>("normed_attention", "(Handle attention, Handle output_norm) -> Handle"),
    function<op::normed_mlp>("normed_mlp", "(Handle mlp, Handle output_norm) -> Handle"),
    function<op::expert_matrices>("expert_matrices", "(Tensor weight, Tensor? bias) -> Handle"),
    function<op::quantized_expert_matrices>(
        "quantized_expert_matrices", "(str format, Tensor codes, Tensor scales, int columns, Tensor? bias) -> Handle"),
    function<op::separate_expert_matrices>("separate_expert_matrices",
                                           "(Handle[] matrices, Tensor! offsets) -> Handle"),
    function<op::experts_of>(
        "experts_of",
        "(Handle norm, Handle router, Handle[] up, Handle down, str activation, int top_k, bool normalizes) -> Handle"),
    function<op::with_shared_expert>("with_shared_expert",
                                     "(Handle experts, Handle[] up, Handle down, Handle gate) -> Handle"),
    function<op::make_stack>("stack", "(Handle[] attentions, Handle[] mlps, Handle final_norm) -> Handle"),
    function<op::stack_without_norm>("stack_without_norm", "(Handle[] attentions, Handle[] mlps) -> Handle"),
    function<op::scaled>("scaled", "(Handle stack, float table, float inputs, float residual, float logits) -> Handle"),
    function<op::soft_capped>("soft_capped", "(Handle stack, float cap) -> Handle"),
    function<op::with_local_rope>("with_local_rope", "(Handle stack, Tensor frequencies, float amplitude) -> Handle"),
    function<op::language_model>("language_model",
                                 "(Handle stack, Handle[] tables, Handle[] head_norm, Handle head) -> Handle"),
    function<op::make_batch>("batch",
                             "(Tensor query_starts, Tensor lengths, Tensor page_table, int decodes, int max_queries, "
                             "int max_length) -> Handle"),
    function<op::make_inputs>("inputs",
                              "(Tensor tokens, Tensor? previous, Tensor? embeddings, Tensor positions, Tensor? "
                              "frequencies, float amplitude) -> Handle"),
    function<op::forward_workspace_size>("forward_workspace_size", "(Handle model, int tokens, int rows) -> int"),
    function<op::forward>("forward",
                          "(Handle model, Handle inputs, Handle batch, Tensor! cache, Tensor rows, Tensor! logits, "
                          "Handle[] sampling, Tensor! workspace) -> int"),
    function<op::forward_with_states>(
        "forward_with_states",
        "(Handle model, Handle inputs, Handle batch, Tensor! cache, Tensor rows, Tensor! logits, Handle[] sampling, "
        "Tensor! workspace, Tensor!? hidden, Tensor!? block_inputs) -> int"),
    function<op::workspace_size>("workspace_size", "(Handle stack, int tokens) -> int"),
    function<op::step>("step",
                       "(Handle stack, Tensor x, Tensor! cache, int past, Tensor? mask, Tensor! workspace, "
                       "Tensor! out, Tensor!? block_inputs) -> int"),
    function<op::rotary_step>("rotary_step",
                              "(Handle stack, Tensor x, Tensor positions, Tensor frequencies, float amplitude, "
                              "Tensor! cache, int past, Tensor? mask, Tensor! workspace, Tensor! out, "
                              "Tensor!? block_inputs) -> int"),
    function<op::hybrid_step>(
        "hybrid_step",
        "(Handle stack, Tensor x, Tensor positions, Tensor frequencies, float amplitude, Tensor![] caches, int[] "
        "pasts, Tensor?[] masks, Tensor! workspace, Tensor! out, Tensor!? block_inputs) -> int"),
    function<op::trace_block>("trace_block",
                              "(Handle stack, Tensor! x, Tensor positions, Tensor? frequencies, float amplitude, "
                              "Tensor! cache, Tensor! workspace, Tensor![] inputs)"),
    function<op::architecture>("architecture", "(Tensor on_device) -> int"),
    function<op::make_codebooks>("codebooks", op::kCodebooksSignature),
    function<op::frame_workspace_size>("frame_workspace_size", "(Handle codebooks, int sequences) -> int"),
    function<op::frame>("frame", op::kFrameSignature),
    function<op::multiply>("multiply", "(Tensor x, Handle matrix, Tensor! out)"),
    function<op::gemm_workspace_size>("gemm_workspace_size", "(Handle matrix, int tokens) -> int"),
    function<op::multiply_many>("gemm", "(Tensor x, Handle matrix, Tensor! out, Tensor! workspace)"),
    function<op::add_norm>("add_norm", "(Handle norm, Tensor! residual, Tensor? delta, Tensor! out)"),
    function<op::route_workspace_size>("route_workspace_size", "(Tensor logits, int top_k) -> int"),
    function<op::route>("route",
                        "(Tensor logits, bool normalizes, Tensor! weights, Tensor! slots, Tensor! slot_tokens, Tensor! "
                        "ends, Tensor! workspace)"),
    function<op::grouped_gemm_workspace_size>("grouped_gemm_workspace_size",
                                              "(Handle[] matrices, int rows, int slots) -> int"),
    function<op::grouped_gemm>("grouped_gemm",
                               "(Tensor x, Handle[] norm, Handle[] matrices, str activation, Tensor? slot_tokens, "
                               "Tensor ends, Tensor! out, Tensor! workspace)"),
    function<op::weighted_sum>("weighted_sum",
                               "(Tensor rows, Tensor weights, Tensor slots, Tensor? residual, Tensor? shared, Tensor? "
                               "shared_gate, Tensor! out)"),
    function<op::sampling_scratch_size>("sampling_scratch_size", "(int rows, int vocabulary) -> int"),
    function<op::make_sampling>("sampling", op::kSamplingSignature),
    function<op::sample_logits>("sample_logits", "(Handle sampling, Tensor logits)"),
    function<op::guide>("guide", "(Tensor logits, float scale, bool normalizes, Tensor! scores)"),
    function<op::filter_logits>("filter_logits",
                                "(Handle sampling, Tensor logits, bool normalizes, int min_kept, Tensor! scores)"),
    function<op::extend_beams>("extend_beams",
                               "(Tensor scores, Tensor beam_scores, Tensor? noise, Tensor? stop_tokens, "
                               "Tensor! candidates, Tensor! totals, Tensor! survivors)"),
    function<op::fork_pages>("fork_pages",
                             "(Tensor! cache, Tensor parents, Tensor pasts, Tensor parent_table, Tensor! page_table)"),
    function<fastgen::norm>("fastgen_norm", fastgen::kNormSignature),
    function<fastgen::activation>("fastgen_activation", fastgen::kActivationSignature),
    function<fastgen::linear>("fastgen_linear", fastgen::kLinearSignature),
    function<fastgen::embed>("fastgen_embed", fastgen::kEmbedSignature),
    function<fastgen::last_rows>("fastgen_last_rows", fastgen::kLastRowsSignature),
    function<fastgen::append>("fastgen_append", fastgen::kAppendSignature),
    function<fastgen::build_atoms>("fastgen_build_atoms", fastgen::kAtomsSignature),
    function<fastgen::atom_sizes>("fastgen_atom_sizes", fastgen::kAtomSizesSignature),
    function<fastgen::attend>("fastgen_attend", fastgen::kAttendSignature),
    function<fastgen::gate>("fastgen_gate", fastgen::kGateSignature),
    function<fastgen::scatter>("fastgen_scatter", fastgen::kScatterSignature),
    function<fastgen::gather>("fastgen_gather", fastgen::kGatherSignature),
    function<op::make_sampler<false>>("sampler", op::kSamplerSignature),
    function<op::make_sampler<true>>("stable_sampler", op::kSamplerSignature),
    function<op::sample>("sample", "(Handle sampler, Tensor logits, Tensor? noise, bool forbid_stop, Tensor! tokens)"))
