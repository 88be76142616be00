// Norms, activations, products, and the first and last rows of a forward pass.
#include "fastgen/arguments.hpp"
#include "fastgen/backend.hpp"
#include "fastgen/functions.hpp"

namespace opsmith::inference::fastgen {

int64_t norm(const Context& context, const Tensor& out, const Tensor& sum, const Tensor& x, const Tensor& addend,
             const Tensor& gamma, const Tensor& beta, double epsilon, const Tensor& workspace) {
  const int64_t tokens = row_count(x);
  const int64_t width = x.size(-1);
  require(epsilon >= 0, "epsilon must not be negative, but is ", epsilon);
  if (beta) beta.has_shape({width});
  if (sum) sum.has_shape_of(x);
  if (addend) addend.has_shape_of(x);
  Workspace room(workspace);
  // The job reads a float32 copy, so `out` may be any of the inputs.
  const Normalization job{{floats_of(gamma.has_shape({width})), floats_of(beta), width, static_cast<float>(epsilon)},
                          room.take<float>(tokens * width),
                          {},
                          tokens,
                          floats_of(out.has_shape_of(x))};
  const Copy inputs{rows_in(x), {{job.residual}, width}, rows_in(addend), rows_in(sum)};
  if (!room.is_given() || tokens == 0) return room.floats();
  for_each_element(context, tokens, width, inputs);
  run(context, job);
  return room.floats();
}

void activation(const Context& context, const Tensor& out, const Tensor& x, const Tensor& bias, const char* name,
                bool gated) {
  const int64_t tokens = row_count(out);
  const int64_t inputs = out.size(-1) * (gated ? 2 : 1);
  require(row_count(x) == tokens && x.size(-1) == inputs, "x must have ", tokens, " rows of ", inputs, ", but has ",
          row_count(x), " of ", x.size(-1));
  if (bias) bias.has_shape({inputs});
  const Activated job{rows_in(x), floats_of(bias), activation_named(name), gated, rows_in(out)};
  if (tokens == 0) return;
  if (gated) require_apart(out, x);
  const bool does_nothing = !gated && !bias && job.activation == Activation::kIdentity && job.x.data == job.out.data;
  if (!does_nothing) for_each_element(context, tokens, out.size(-1), job);
}

int64_t linear(const Context& context, const Tensor& out, const Tensor& x, const Part<Linear>& matrix,
               const Tensor& workspace) {
  const Linear& weights = matrix.on(context);
  require(x.size(-1) == weights.columns && out.size(-1) == weights.rows, "the matrix takes rows of ", weights.columns,
          " to rows of ", weights.rows, ", but x and out have rows of ", x.size(-1), " and ", out.size(-1));
  require(weights.input_order == nullptr, "matrix must have no input order");
  const Rows inputs = rows_in(x.has_type(out.type()));
  Projection job;
  job.matrices = Matrices::only(weights);
  job.may_round_inputs = is_as_precise(weights, out.type());
  job.tokens = row_count(x);
  job.out = floats_of(out);
  require(row_count(out) == job.tokens, "out must have as many rows as x");
  if (job.tokens == 0) return 0;
  require_apart(out, x);
  require(are_apart(out, weights.weight.data, weights.rows * weights.row_bytes()), "out must not overlap the weights");

  Workspace room(workspace);
  auto* own = room.take<float>(backend_workspace(job.matrices, job.tokens));
  job.x = {room.take<float>(x.count())};
  if (!room.is_given()) return room.floats();
  if (x.contiguous() && is_aligned(x.data(), 16) && takes_inputs(context, weights, job.tokens, x.type())) {
    job.x = inputs.data;
  } else {
    for_each_element(context, job.tokens, weights.columns, Copy{inputs, {job.x, weights.columns}});
  }
  run(context, job, own);
  return room.floats();
}

void embed(const Context& context, const Tensor& out, const Tensor& ids, const Tensor& table,
           const Tensor& position_table, int64_t position_offset, const Tensor& seqs, const Tensor& tokens_to_seq) {
  const int64_t tokens = row_count(out.has_shape({kAnySize, kAnySize}));
  const int64_t width = out.size(1);
  require(ids.type() == Type::kInt32 || ids.type() == Type::kInt64, "ids must be int32 or int64, but is ",
          name_of(ids.type()));
  require(position_offset >= -kLargestAxis && position_offset <= kLargestAxis, "position_offset must be within ",
          kLargestAxis, " of zero, but is ", position_offset);
  const RaggedEmbedding job{ragged_tokens(context, seqs, tokens_to_seq, tokens),
                            ids.has_shape({tokens}).is_contiguous().data(),
                            ids.type() == Type::kInt64,
                            rows_in(table.has_shape({kAnySize, width})),
                            table.size(0),
                            rows_in(position_table),
                            position_table ? axis_of(position_table.has_shape({kAnySize, width}), 0) : 0,
                            position_offset,
                            rows_in(out)};
  if (tokens > 0) for_each_element(context, tokens, width, job);
}

void last_rows(const Context& context, const Tensor& out, const Tensor& x, const Tensor& batch, const Tensor& seqs) {
  const LastRows job{int32_of(batch, {2}), sequences_in(seqs), rows_in(x.has_shape({kAnySize, kAnySize})), row_count(x),
                     rows_in(out.has_shape({kAnySize, x.size(1)}))};
  const int64_t sequences = std::min(row_count(out), seqs.size(0));
  if (sequences == 0) return;
  require_apart(out, x);
  for_each_element(context, sequences, x.size(1), job);
}

}  // namespace opsmith::inference::fastgen
