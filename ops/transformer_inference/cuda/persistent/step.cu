#include "cuda/persistent/step.cuh"

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/persistent/exchange.cuh"
#include "cuda/persistent/kernel.cuh"

namespace opsmith::inference::persistent {
namespace {

// No Hopper GPU has more multiprocessors.
constexpr int kMaxBlocks = 144;

std::array<Matrices, kPhases> matrices_of(const Block& block) {
  return {block.attention.qkv, Matrices::only(block.attention.output), block.mlp.up, Matrices::only(block.mlp.down)};
}

std::array<const Norm*, 4> norms_of(const Block& block) {
  const Scoring& scoring = block.attention.scoring;
  return {&block.attention.norm, &block.mlp.norm, &scoring.query_norm, &scoring.key_norm};
}

// Whether the kernel can run `block` with the shapes, types and settings of `first`.
bool suits(const Block& block, const Block& first) {
  const auto is_small = [&](Floats values) {
    return !values || (values.type == first.attention.norm.weight.type && is_aligned(values.data, 16));
  };
  const auto own = matrices_of(block);
  const auto usual = matrices_of(first);
  for (size_t index = 0; index < kPhases; ++index) {
    const Norm& norm = *norms_of(block)[index];
    if (!is_small(norm.weight) || !is_small(norm.bias) || norm.epsilon != norms_of(first)[index]->epsilon) return false;
    if (norm.centres() && norm.width > kWidestLayerNorm) return false;
    if (own[index].count != usual[index].count) return false;
    for (int part = 0; part < own[index].count; ++part) {
      const Linear& linear = own[index].parts[part];
      const bool is_alike = linear.stored_as(usual[0].parts[0]) && linear.rows == usual[index].parts[part].rows &&
                            linear.columns == usual[index].columns();
      if (!is_alike || !has_whole_pieces(linear) || linear.row_bytes() % 16 != 0 || linear.rows % kBandRows != 0 ||
          !is_aligned(linear.scales, 16) || !is_small(linear.bias)) {
        return false;
      }
    }
  }
  return block.mlp.activation == first.mlp.activation;
}

// A layer's exchange has what its phases pass on, and then the records of a split attention.
int64_t passed_floats(const Stack& stack) {
  return stack.heads().qkv_width() + stack.heads().width() + stack.width() + stack.blocks.front().mlp.down.columns;
}

Layer layer_of(const Block& block) {
  Layer layer{};
  const auto matrices = matrices_of(block);
  for (int phase = 0; phase < kPhases; ++phase) {
    for (int part = 0; part < matrices[phase].count; ++part) {
      const Linear& linear = matrices[phase].parts[part];
      const int index = first_matrix(phase) + part;
      layer.weights[index] = linear.weight.as<char>();
      layer.scales[index] = linear.scales;
      layer.biases[index] = linear.bias.data;
    }
  }
  const auto norms = norms_of(block);
  for (size_t which = 0; which < 2; ++which) {
    layer.norms[which][0] = norms[which]->weight.data;
    layer.norms[which][1] = norms[which]->bias.data;
    layer.head_norms[which] = norms[2 + which]->weight.data;
  }
  layer.scale = block.attention.scoring.scale;
  layer.window = block.attention.scoring.window;
  return layer;
}

// `residuals` and `exchange` are offsets into the workspace.
void set_shapes(Program& program, const Stack& stack, int blocks, int residuals, int exchange) {
  const Block& block = stack.blocks.front();
  const int splits = program.plan.splits == 1 ? 0 : program.plan.splits;
  const auto layer_floats =
      static_cast<int>(passed_floats(stack) + stack.heads().queries * splits * record_floats(stack.heads().size));
  const auto next_place = [&](int64_t floats) {
    return Place{std::exchange(exchange, exchange + static_cast<int>(floats)), layer_floats};
  };
  const auto width = static_cast<int>(stack.width());
  const auto matrices = matrices_of(block);
  for (int phase = 0; phase < kPhases; ++phase) {
    const Matrices& own = matrices[phase];
    PhaseShape& shape = program.shapes[phase];
    shape.columns = static_cast<int>(own.columns());
    shape.slices = static_cast<int>(own.parts[0].groups());
    shape.rows[0] = static_cast<int>(own.parts[0].rows);
    shape.rows[1] = static_cast<int>(own.parts[1].rows);
    shape.outputs = static_cast<int>(own.outputs());
    shape.block_outputs = ceil_div(shape.outputs, blocks * kBandRows) * kBandRows;
    shape.band_stages = ceil_div(shape.slices, program.stage_slices);
    shape.gated = own.gated;
    shape.epsilon = norms_of(block)[phase / 2]->epsilon;
    shape.input = phase == kQkv      ? Place{residuals, width}
                  : phase == kOutput ? next_place(shape.columns)
                                     : program.shapes[phase - 1].output;
    shape.output = phase == kDown ? Place{residuals + width, width} : next_place(shape.outputs);
    program.sum_rows = std::max(program.sum_rows, shape.block_outputs * (own.gated ? 2 : 1));
  }
  program.records = next_place(0);
}

// All but the layers and the ring.
Program program_of(const Launcher& launcher, const Stack& stack, const Step& step) {
  const Block& first = stack.blocks.front();
  const Linear& matrix = first.attention.output;
  Program program{};
  program.coding = matrix.coding;
  program.weight_type = matrix.weight.type;
  program.small_type = first.attention.norm.weight.type;
  program.bits = static_cast<int>(matrix.bits());
  program.stage_slices = stage_slices(program.bits);
  program.activation = first.mlp.activation;
  program.heads = stack.heads();
  program.head_epsilons[0] = first.attention.scoring.query_norm.epsilon;
  program.head_epsilons[1] = first.attention.scoring.key_norm.epsilon;
  program.history = step.history;
  program.plan = plan_attention(step.history.cache, stack.heads(), 1, most_visible(stack, step),
                                launcher.multiprocessors, {1, kMaxTogether});
  program.shares = program.plan.teams(stack.heads()) * program.plan.splits;
  program.turns = turns_of(stack, step);
  program.workspace = step.workspace;
  set_shapes(program, stack, launcher.multiprocessors, static_cast<int>(residual_of(stack, step, 0) - step.workspace),
             static_cast<int>(WorkspaceLayout(stack, 1).backend));
  return program;
}

}  // namespace

int64_t workspace_floats(const Stack& stack) {
  const auto is_suited = [&](const Block& block) { return suits(block, stack.blocks.front()); };
  if (!std::all_of(stack.blocks.begin(), stack.blocks.end(), is_suited)) return 0;
  const int64_t floats = stack.layers() * (passed_floats(stack) + split_record_floats(stack.heads(), 1, kMaxBlocks));
  // Places are 32-bit.
  return floats < int64_t{1} << 29 ? floats : 0;
}

bool try_step(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start) {
  if (step.tokens() != 1 || launcher.architecture != 90 || launcher.attribute(cudaDevAttrComputeCapabilityMajor) != 9 ||
      workspace_floats(stack) == 0) {
    return false;
  }
  Program program = program_of(launcher, stack, step);
  if (program.plan.lanes_per_key == 0 || program.shares > launcher.multiprocessors ||
      !lay_out_ring(program, launcher.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin))) {
    return false;
  }

  float* exchange = step.workspace + WorkspaceLayout(stack, 1).backend;
  start.fills[0] = {reinterpret_cast<uint32_t*>(exchange), stack.layers() * program.records.stride, kBlank};
  start.fills[1] = {reinterpret_cast<uint32_t*>(residual_of(stack, step, 1)), stack.layers() * stack.width(), kBlank};
  launch_step_start(launcher, start);
  for (int first = 0; first < stack.layers(); first += Program::kMaxLayers) {
    program.first_layer = first;
    program.layer_count = std::min(Program::kMaxLayers, static_cast<int>(stack.layers()) - first);
    std::transform(stack.blocks.begin() + first, stack.blocks.begin() + first + program.layer_count, program.layers,
                   layer_of);
    if (!launch(launcher, program)) return false;
  }
  return true;
}

}  // namespace opsmith::inference::persistent
