#include "cuda/sm90/step.cuh"

#include <algorithm>
#include <utility>

#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/layers.cuh"

namespace opsmith::inference::sm90 {
namespace {

// No Hopper GPU has more multiprocessors.
constexpr int kMaxBlocks = 144;

Layer layer_of(const LayerJobs& jobs) {
  Layer layer{};
  for (int phase = 0; phase < kPhases; ++phase) {
    const Projection& job = *jobs.phases[phase];
    for (int part = 0; part < job.matrices.count; ++part) {
      const Linear& linear = job.matrices.parts[part];
      const int index = first_matrix(phase) + part;
      layer.weights[index] = linear.weight.as<char>();
      layer.scales[index] = linear.scales;
      layer.biases[index] = linear.bias.data;
    }
    if (!has_norm(phase)) continue;
    layer.norms[phase / 2][0] = job.norm.weight.data;
    layer.norms[phase / 2][1] = job.norm.bias.data;
  }
  const Attention& attention = *jobs.attention;
  layer.head_norms[0] = attention.scoring.query_norm.weight.data;
  layer.head_norms[1] = attention.scoring.key_norm.weight.data;
  layer.scale = attention.scoring.scale;
  layer.window = attention.scoring.window;
  layer.batch = attention.batch;
  layer.cache_layer = attention.layer;
  return layer;
}

// A layer's exchange has what its phases pass on, and then the records of split-KV. `exchange` is an offset from the
// first layer's input.
void set_shapes(Program& program, const LayerJobs& first, int blocks, int exchange) {
  const int splits = program.plan.splits == 1 ? 0 : program.plan.splits;
  int64_t layer_floats = program.heads.width() + program.heads.queries * splits * record_floats(program.heads.size);
  for (const int phase : {kQkv, kOutput, kUp}) layer_floats += first.phases[phase]->matrices.outputs();
  const auto next_place = [&](int floats) {
    return Place{std::exchange(exchange, exchange + floats), static_cast<int>(layer_floats)};
  };
  const auto width = static_cast<int>(first.phases[kQkv]->matrices.columns());
  for (int phase = 0; phase < kPhases; ++phase) {
    const Matrices& own = first.phases[phase]->matrices;
    PhaseShape& shape = program.shapes[phase];
    shape.columns = static_cast<int>(own.columns());
    shape.slices = static_cast<int>(own.parts[0].groups());
    shape.rows[0] = static_cast<int>(own.parts[0].rows);
    shape.rows[1] = static_cast<int>(own.parts[1].rows);
    shape.outputs = static_cast<int>(own.outputs());
    shape.block_outputs = ceil_div(shape.outputs, blocks * kBandRows) * kBandRows;
    shape.band_stages = ceil_div(shape.slices, program.stage_slices);
    shape.gated = own.gated;
    shape.epsilon = first.phases[phase]->norm.epsilon;
    shape.input = phase == kQkv      ? Place{0, width}
                  : phase == kOutput ? next_place(shape.columns)
                                     : program.shapes[phase - 1].output;
    shape.output = phase == kDown ? Place{width, width} : next_place(shape.outputs);
    program.sum_rows = std::max(program.sum_rows, shape.block_outputs * (own.gated ? 2 : 1));
  }
  program.records = next_place(0);
}

// All that the programs depend on, beside the stack.
struct Setting {
  const Batch* batches = nullptr;
  float* exchange = nullptr;
  int32_t batch_count = 0;
  bool has_rope = false;
  DecodePlan attention;

  bool operator==(const Setting&) const = default;
};

// None if the kernel cannot run the jobs.
std::vector<Program> programs_of(const Launcher& launcher, std::span<const Job> jobs, const Setting& setting) {
  const std::vector<LayerJobs> layers = layers_of(jobs);
  if (layers.empty()) return {};
  const LayerJobs& first = layers.front();
  const Projection& qkv = *first.phases[kQkv];
  const Linear& matrix = qkv.matrices.parts[0];
  Program program{};
  program.coding = matrix.coding;
  program.weight_type = matrix.weight.type;
  program.small_type = qkv.norm.weight.type;
  program.bits = static_cast<int>(matrix.bits());
  program.stage_slices = stage_slices(program.bits);
  program.activation = first.phases[kUp]->activation;
  program.heads = first.attention->heads;
  program.head_epsilons[0] = first.attention->scoring.query_norm.epsilon;
  program.head_epsilons[1] = first.attention->scoring.key_norm.epsilon;
  program.plan = setting.attention;
  program.attending_blocks = program.plan.teams(program.heads) * program.plan.splits;
  program.batches = setting.batches;
  program.rope = first.attention->rope;
  program.workspace = qkv.x.as<float>();
  set_shapes(program, first, launcher.gpu.multiprocessors, static_cast<int>(setting.exchange - program.workspace));
  if (program.attending_blocks > launcher.gpu.multiprocessors ||
      !lay_out_ring(program, launcher.gpu.block_shared_bytes)) {
    return {};
  }

  std::vector<Program> programs;
  for (const auto count = static_cast<int>(layers.size()); program.first_layer < count;
       program.first_layer += Program::kMaxLayers) {
    program.layer_count = std::min(Program::kMaxLayers, count - program.first_layer);
    const auto own = layers.begin() + program.first_layer;
    std::transform(own, own + program.layer_count, program.layers, layer_of);
    programs.push_back(program);
  }
  return programs;
}

}  // namespace

struct PersistentStep::Plan {
  Setting setting;
  std::vector<Program> programs;
};

PersistentStep::PersistentStep() : plan_(std::make_unique<Plan>()) {}
PersistentStep::~PersistentStep() = default;

int64_t PersistentStep::exchange_floats(const Stack& stack) {
  const Heads& heads = stack.heads();
  const int64_t passed = heads.qkv_width() + heads.width() + stack.width() + stack.blocks.front().mlp.down.columns;
  const int64_t floats = stack.layers() * (passed + split_record_floats(heads, kMaxBlocks, kMaxSimtTeam));
  // Places are 32-bit.
  return floats < int64_t{1} << 29 ? floats : 0;
}

bool PersistentStep::try_run(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start,
                             std::span<const Job> blocks, float* exchange) {
  if (step.tokens() != 1 || launcher.gpu.architecture != 90 ||
      launcher.attribute(cudaDevAttrComputeCapabilityMajor) != 9 || !is_vectorised(step, stack.heads()) ||
      exchange_floats(stack) == 0) {
    return false;
  }
  const Setting setting{start.batches_copy, exchange, step.batch_count, start.rope.out != nullptr,
                        plan_simt_decode(step.batches[0].cache.data.type, stack.heads(), 1, max_visible(stack, step),
                                         launcher.gpu.multiprocessors)};
  if (setting != plan_->setting) *plan_ = {setting, programs_of(launcher, blocks, setting)};
  if (plan_->programs.empty()) return false;

  const Program& first = plan_->programs.front();
  start.fills[0] = {reinterpret_cast<uint32_t*>(exchange), stack.layers() * first.records.stride, kSentinel};
  start.fills[1] = {reinterpret_cast<uint32_t*>(first.workspace + stack.width()), stack.layers() * stack.width(),
                    kSentinel};
  launch_step_start(launcher, start);
  return std::ranges::all_of(plan_->programs, [&](const Program& program) { return launch(launcher, program); });
}

}  // namespace opsmith::inference::sm90
