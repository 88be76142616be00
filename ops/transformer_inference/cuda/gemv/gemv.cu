// Decides the form of a GEMV's operands, and launches its kernels.
//
// For a few inputs, each block does the prologue for itself, so a projection is one kernel. For more, that would cost
// more than the weights, and a small kernel does it once. The same kernel adds the partial sums of split-K, so where an
// RMSNorm follows, as after a block's two narrow matrices, split-K costs no kernel of its own.
#include "cuda/gemv/gemv.cuh"
#include "cuda/gemv/problem.cuh"

namespace opsmith::inference::gemv {
namespace {

// A block takes about as long to convert so many inputs as a kernel that does it for all.
constexpr int64_t kMaxOwnInputs = 10'000;
constexpr int kReduceThreads = 64;
constexpr int kWarpColumns = 8 * kWarpSize;

// What lies between two GEMVs: the end of the one before, the prologue of the one after, or both.
struct ReduceConvert {
  const float* partial_sums = nullptr;
  int splits = 0;
  int columns = 0;
  Epilogue epilogue;
  Prologue prologue{};
  char* lines = nullptr;
  float* squares = nullptr;
  int span_bytes = 0;
  RowChoice rows{};
};

// A thread takes 8 columns of a token.
__global__ void __launch_bounds__(kReduceThreads) reduce_convert(const __grid_constant__ ReduceConvert job) {
  let_next_kernel_start();
  const Epilogue& epilogue = job.epilogue;
  const Prologue& prologue = job.prologue;
  const int token = blockIdx.y;
  const int column = 8 * (blockIdx.x * kReduceThreads + threadIdx.x);
  const bool inside = column < job.columns;
  const int index = token * job.columns + column;
  const int spans = ceil_div(job.columns, kSpanColumns);
  char* span = job.lines + (token * prologue.parts * spans + column / kSpanColumns) * job.span_bytes;
  const Octet weights = prologue.load_weights(column);
  // The residual has left the L2 cache, and later would queue behind the next GEMV's weights. It is settled, since a
  // GEMV with split-K lets this kernel start only after its own wait.
  Octet residual{};
  if (inside && epilogue.residual != nullptr) {
    const auto* quads = reinterpret_cast<const float4*>(epilogue.residual + index);
    residual = {reinterpret_bits<Quad>(__ldcg(quads)), reinterpret_bits<Quad>(__ldcg(quads + 1))};
  }
  wait_for_earlier_kernels();

  const float* row = prologue.x + int64_t{job.rows.of(token)} * job.columns;
  Octet x;
  if (job.splits == 0) {
    x = Octet::load(row + column, inside);
  } else {
    Octet partial[kMaxSplits];
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split)
      partial[split] =
          Octet::load(job.partial_sums + split * gridDim.y * job.columns + index, inside && split < job.splits);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Quad sums = partial[0].halves[half];
#pragma unroll
      for (int split = 1; split < kMaxSplits; ++split) sums.add(partial[split].halves[half]);
      x.halves[half] = epilogue.apply({sums}, residual.halves[half]);
      if (inside) epilogue.store_vector(index + 4 * half, x.halves[half]);
    }
    if (job.lines == nullptr) return;
  }
  const Moments moments = prologue.moments_of(row);
  const float squares = reduce_lanes(
      prologue.convert(x, weights, moments, column, spans * kSpanColumns, span, spans * job.span_bytes), Sum{});
  if (inside && threadIdx.x % kWarpSize == 0)
    job.squares[token * ceil_div(job.columns, kWarpColumns) + column / kWarpColumns] = squares;
}

void launch_reduce_convert(const Launcher& launcher, const ReduceConvert& job, int64_t tokens) {
  const dim3 blocks(ceil_div(job.columns, 8 * kReduceThreads), tokens);
  // It asks for shared memory as the GEMV does, so that the two can share a multiprocessor.
  launcher.overlapped(reduce_convert, {.blocks = blocks, .threads = kReduceThreads, .shared_percent = 100}, job);
}

// Offsets in the workspace, in floats. The lines come first. The partial sums lie past the next job's lines and squares
// too, since one kernel reads the one and writes the others.
struct Layout {
  int64_t squares;
  int64_t partial_sums;
  int64_t end;

  Layout(const Matrices& matrices, int64_t tokens) : squares(line_floats(matrices.columns(), tokens)) {
    const int64_t rows = !matrices.gated && matrices.outputs() <= kMaxSplitRows / 2 ? matrices.outputs() : 0;
    const int64_t columns = std::max(matrices.columns(), rows);
    partial_sums =
        line_floats(columns, tokens) + ceil_div<int64_t>(tokens * ceil_div<int64_t>(columns, kWarpColumns), 4) * 4;
    end = partial_sums + tokens * std::min<int64_t>(kMaxSplits * rows, kMaxSplitRows);
  }

  static int64_t line_floats(int64_t columns, int64_t tokens) {
    return 2 * tokens * ceil_div<int64_t>(columns, kSpanColumns) * kScaledSpanBytes / 4;
  }
};

bool allows_vector_copies(const Linear& linear) {
  const int64_t line_bits = (linear.column_major ? linear.rows : linear.columns) * linear.bits();
  constexpr int64_t kMaxAxis = 1 << 24;  // keeps offsets within 32 bits
  return std::max(linear.rows, linear.columns) <= kMaxAxis && linear.columns % 8 == 0 && line_bits % 128 == 0 &&
         is_aligned(linear.weight.data, 16);
}

// One pattern of copies serves all the matrices.
bool allows_vector_copies(const Projection& job) {
  const Linear* parts = job.matrices.parts;
  return is_aligned(job.x.data, 16) && is_aligned(job.norm.weight.data, 16) && is_aligned(job.norm.bias.data, 16) &&
         std::all_of(parts, parts + job.matrices.count, [&](const Linear& part) {
           return allows_vector_copies(part) && part.column_major == parts[0].column_major &&
                  (!part.column_major || part.rows == parts[0].rows);
         });
}

bool has_mma_for(const Launcher& launcher, Type type) {
  return type == Type::kFloat16 || (type == Type::kBfloat16 && launcher.gpu.architecture >= 80);
}

int input_parts(const Projection& job) {
  return job.x.type != Type::kFloat32 || (job.may_round_inputs && job.tokens > kMaxUnroundedTokens) ? 1 : 2;
}

Prologue prologue_of(const Plan& plan) {
  const Projection& job = *plan.job;
  const Linear& linear = job.matrices.parts[0];
  const bool pairs_as_codes =
      plan.source != Source::kJob && linear.coding == Coding::kInt4 && linear.group_columns() > 32;
  return {job.x.as<float>(), job.norm,     static_cast<int>(linear.columns),
          plan.input_parts,  plan.operand, pairs_as_codes};
}

Epilogue epilogue_of(const Projection& job) {
  const Linear* parts = job.matrices.parts;
  const bool vectorised =
      job.out.aligned_to(4) && is_aligned(job.residual, 16) && (parts[0].rows | parts[1].rows | parts[2].rows) % 4 == 0;
  return {job.out,    job.residual, static_cast<int>(job.matrices.outputs()), job.activation, job.matrices.gated,
          vectorised, job.scale};
}

// Of lines that are `pitch` bytes apart.
CopyPattern pattern_of(const Passes& passes, int team, int piece_bytes, int64_t pitch, int shared_pitch, bool across,
                       int stage_extent, int extent) {
  const int lines = team / passes.line_threads;
  const int bytes = passes.line_threads * piece_bytes;
  return {.pitch = pitch,
          .pass_step = passes.run_along ? bytes : lines * pitch,
          .stage_step = across ? stage_extent * pitch : stage_extent,
          .shared_pitch = shared_pitch,
          .shared_pass_step = passes.run_along ? bytes : lines * shared_pitch,
          .piece_bytes = piece_bytes,
          .line_shift = shift_of(passes.line_threads),
          .pass_shift = shift_of(passes.run_along ? bytes : lines),
          .extent = extent,
          .stage_extent = stage_extent,
          .pass_extent = across             ? lines
                         : passes.run_along ? bytes
                                            : 0,
          .passes_run_along = passes.run_along,
          .across = across};
}

void set_copies(Problem& problem, const Plan& plan, const GpuLimits& gpu) {
  const Shape& shape = plan.shape;
  const Tiling& tiling = plan.tiling;
  const Linear* parts = plan.job->matrices.parts;
  const int team = tiling.team_threads / shape.halves();
  const auto row_bytes = static_cast<int>(parts[0].row_bytes());
  const bool across = shape.column_major;
  problem.weight_copies = pattern_of(
      weight_passes(shape, tiling), team, 16, across ? parts[0].rows * shape.bits / 8 : row_bytes, tiling.weight_pitch,
      across, across ? tiling.stage_columns : tiling.line_bytes, across ? shape.columns : row_bytes);
  const int line_bytes =
      plan.source == Source::kJob ? 2 * shape.columns : ceil_div(shape.columns, kSpanColumns) * shape.span_bytes;
  problem.input_copies = pattern_of(input_passes(shape, tiling), tiling.team_threads, 16, line_bytes,
                                    tiling.input_pitch, false, tiling.stage_input_bytes, line_bytes);
  if (!parts[0].coded()) return;
  const int stage_scales = 4 * tiling.stage_columns / shape.group_columns;
  const int row_scales = 4 * static_cast<int>(parts[0].groups());
  const bool is_wide = gpu.has_async_copy() && (stage_scales | row_scales) % 16 == 0 &&
                       std::all_of(parts, parts + 3, [](const Linear& part) { return is_aligned(part.scales, 16); });
  problem.scale_copies = pattern_of(scale_passes(shape, tiling, is_wide ? 4 : 1), team, is_wide ? 16 : 4, row_scales,
                                    tiling.weight_pitch, false, stage_scales, row_scales);
}

// Whether the kernel that ends the one does the prologue of the other. A LayerNorm needs the whole row first.
bool hands_over(const Plan& before, const Plan& after) {
  return before.tiling.splits > 1 && after.source == Source::kPrologueKernel && !after.job->norm.centres() &&
         after.job->x == before.job->out && after.job->tokens == before.job->tokens &&
         after.shape.columns == before.job->matrices.outputs();
}

void add_prologue(ReduceConvert& job, const Plan& plan, int64_t tokens, float* room) {
  job.columns = plan.shape.columns;
  job.prologue = prologue_of(plan);
  job.lines = reinterpret_cast<char*>(room);
  job.squares = room + Layout(plan.job->matrices, tokens).squares;
  job.span_bytes = plan.shape.span_bytes;
}

void take_lines(Problem& problem, const ReduceConvert& job) {
  problem.lines = job.lines;
  problem.squares = job.squares;
  problem.square_count = ceil_div(job.columns, kWarpColumns);
}

}  // namespace

Problem problem_of(const Plan& plan, const GpuLimits& gpu) {
  const Projection& job = *plan.job;
  const Tiling& tiling = plan.tiling;
  const Linear& first = job.matrices.parts[0];
  const int half_rows = tiling.block_rows / plan.shape.halves();
  const auto tokens = static_cast<int>(job.tokens);
  Problem problem{.tiling = tiling,
                  .stages = ceil_div(plan.shape.columns, tiling.stage_columns),
                  .coding = first.coding,
                  .weight_type = first.weight.type,
                  .group_shift = first.group_shift,
                  .zero_point_mask = first.zero_point_mask(),
                  .tokens = tokens,
                  .span_bytes = plan.shape.span_bytes,
                  .column_shift = shift_of(tiling.column_warps),
                  .token_shift = shift_of(power_below(std::max(tiling.row_warps * tiling.column_warps / tokens, 1))),
                  .quad_shift = shift_of(power_above(half_rows / 4)),
                  .prologue = prologue_of(plan),
                  .epilogue = epilogue_of(job)};
  int blocks = 0;
  int outputs = 0;
  for (int index = 0; index < Matrices::kMaxParts; ++index) {
    const Linear& part = job.matrices.parts[index];
    const int rows = plan.shape.rows[index];
    problem.parts[index] = {
        part.weight.as<char>(), reinterpret_cast<const char*>(part.scales), part.bias, rows, blocks, outputs};
    blocks += ceil_div(rows, half_rows);
    outputs += rows;
  }
  set_copies(problem, plan, gpu);
  if (plan.source == Source::kJob) problem.lines = job.x.as<char>();
  return problem;
}

Upcoming upcoming_of(const Matrices& next, int bytes, int blocks, const Tiling& own) {
  const Linear* parts = next.parts;
  const int halves = next.gated ? 2 : 1;
  const int half_blocks = blocks / halves;
  const int pieces = bytes / halves / Upcoming::kPieceBytes;
  if (parts[0].column_major || half_blocks == 0 || pieces == 0) return {};
  const auto rows = static_cast<int>(std::min<int64_t>(parts[0].rows, pieces));
  const auto row_pieces =
      std::min<int64_t>({pieces / rows, parts[0].row_bytes() / Upcoming::kPieceBytes, own.team_threads});
  if (row_pieces == 0) return {};
  return {.weights = {parts[0].weight.as<char>(), parts[1].weight.as<char>()},
          .pitch = parts[0].row_bytes(),
          .rows = rows,
          .row_shift = shift_of(power_below(static_cast<int>(row_pieces))),
          .block_rows = ceil_div(rows, half_blocks),
          .half_blocks = half_blocks,
          .blocks = halves * half_blocks};
}

void launch_prologue(const Launcher& launcher, const Plan& plan, int64_t tokens, const RowChoice& rows, float* room,
                     Problem& problem) {
  ReduceConvert start;
  start.rows = rows;
  add_prologue(start, plan, tokens, room);
  take_lines(problem, start);
  launch_reduce_convert(launcher, start, tokens);
}

int64_t prologue_workspace(const Matrices& matrices, int64_t tokens) { return Layout(matrices, tokens).partial_sums; }

bool is_fast_for(const Projection& job) { return allows_vector_copies(job); }

bool takes_inputs(const Launcher& launcher, const Linear& linear, Type type) {
  if (!allows_vector_copies(linear) || !has_mma_for(launcher, type)) return false;
  if (!linear.coded()) return linear.weight.type == type;
  return type == Type::kFloat16 || linear.coding == Coding::kInt4;
}

int64_t max_tokens(const Launcher& launcher, const Linear& linear, bool may_round_inputs) {
  const bool rescales = !linear.coded() && !has_mma_for(launcher, linear.weight.type);
  return max_lines(rescales) / (may_round_inputs ? 1 : 2);
}

Plan plan(const Launcher& launcher, const Projection& job, bool has_room, Type model_type) {
  const Linear* parts = job.matrices.parts;
  const bool is_narrow = job.x.type != Type::kFloat32;
  Plan plan{.job = &job, .uses_fallback = !allows_vector_copies(job), .input_parts = input_parts(job)};
  require(!is_narrow || (!plan.uses_fallback && !job.norm.weight && takes_inputs(launcher, parts[0], job.x.type)),
          "this matrix takes only float32 inputs");
  if (plan.uses_fallback) return plan;
  // The model's width decides, since one small kernel among a block's products costs more than it saves.
  const int64_t width = std::min(job.matrices.columns(), job.matrices.outputs());
  const bool has_many_inputs =
      job.tokens > kMaxUnroundedTokens || (has_room && job.tokens > 1 && job.tokens * width > kMaxOwnInputs);
  plan.source = is_narrow ? Source::kJob : has_many_inputs ? Source::kPrologueKernel : Source::kBlocks;
  const bool wants_bfloat16 = is_narrow ? job.x.type == Type::kBfloat16
                                        : !parts[0].coded() || (plan.input_parts == 1 && model_type == Type::kBfloat16);
  if (wants_bfloat16 && takes_inputs(launcher, parts[0], Type::kBfloat16)) plan.operand = Type::kBfloat16;
  const auto rows = [&](int part) { return static_cast<int>(parts[part].rows); };
  plan.shape = {.lines = static_cast<int>(job.tokens) * plan.input_parts,
                .span_bytes = is_narrow || plan.operand == Type::kBfloat16 ? kPlainSpanBytes : kScaledSpanBytes,
                .converts_inputs = plan.source == Source::kBlocks,
                .may_split = has_room && plan.source != Source::kBlocks && !job.matrices.gated &&
                             epilogue_of(job).vectorised && job.matrices.outputs() % 8 == 0,
                .rows = {rows(0), rows(1), rows(2)},
                .gated = job.matrices.gated,
                .columns = static_cast<int>(parts[0].columns),
                .bits = static_cast<int>(parts[0].bits()),
                .group_columns = parts[0].coded() ? parts[0].group_columns() : 0,
                .column_major = parts[0].column_major};
  plan.tiling = tile(plan.shape, launcher.gpu);
  return plan;
}

int64_t workspace(const Matrices& matrices, int64_t tokens) {
  return tokens <= 1 ? 0 : Layout(matrices, std::min<int64_t>(tokens, kMaxLines)).end;
}

void launch(Launcher launcher, const Plan& plan, float* room, const std::optional<Plan>& before,
            const std::optional<Plan>& after) {
  const Projection& job = *plan.job;
  if (plan.uses_fallback)
    return launch_fallback(launcher, job.matrices, prologue_of(plan), epilogue_of(job), job.tokens);
  Problem problem = problem_of(plan, launcher.gpu);
  if (after && !after->uses_fallback) {
    const int blocks = std::min(plan.tiling.row_blocks * plan.tiling.splits, launcher.gpu.multiprocessors);
    problem.upcoming = upcoming_of(after->job->matrices, prefetch_bytes(launcher.gpu), blocks, plan.tiling);
  }
  if (plan.source == Source::kPrologueKernel) {
    ReduceConvert start{};
    add_prologue(start, plan, job.tokens, room);
    take_lines(problem, start);
    if (!before || !hands_over(*before, plan)) {
      launch_reduce_convert(launcher, start, job.tokens);
      launcher.may_overlap = true;
    }
  }
  if (plan.tiling.splits == 1) return launch_kernel(launcher, problem);

  float* partial_sums = room + Layout(job.matrices, job.tokens).partial_sums;
  ReduceConvert end{partial_sums, plan.tiling.splits, problem.epilogue.count, problem.epilogue};
  problem.epilogue = {.out = {partial_sums}, .count = end.columns, .vectorised = true};
  launch_kernel(launcher, problem);
  if (after && hands_over(plan, *after)) add_prologue(end, *after, job.tokens, room);
  launcher.may_overlap = true;
  launch_reduce_convert(launcher, end, job.tokens);
}

}  // namespace opsmith::inference::gemv
