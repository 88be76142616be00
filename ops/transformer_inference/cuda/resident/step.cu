#include "cuda/resident/step.cuh"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/resident/attention.cuh"
#include "cuda/resident/kernel.cuh"
#include "cuda/resident/layers.cuh"

namespace opsmith::inference::resident {
namespace {

using Tensors = std::array<void*, kLayerTensors>;

Tensors tensors_of(const LayerJobs& jobs) {
  Tensors tensors{};
  for (int phase = 0; phase < kPhases; ++phase) {
    const Projection& job = *jobs.phases[phase];
    for (int part = 0; part < job.matrices.count; ++part) {
      const Linear& linear = job.matrices.parts[part];
      const int matrix = first_matrix(phase) + part;
      tensors[matrix] = linear.bias.data;
      tensors[kWeights + matrix] = linear.weight.data;
      tensors[kScales + matrix] = const_cast<float*>(linear.scales);
    }
    if (!has_norm(phase)) continue;
    tensors[norm_vector(phase)] = job.norm.weight.data;
    tensors[norm_vector(phase) + 1] = job.norm.bias.data;
  }
  tensors[kHeadNorms] = jobs.attention->scoring.query_norm.weight.data;
  tensors[kHeadNorms + 1] = jobs.attention->scoring.key_norm.weight.data;
  return tensors;
}

// Deals the layers to as few copies of `program` as can hold their tensors.
std::vector<Program> with_layers(Program program, const std::vector<LayerJobs>& layers) {
  std::vector<Tensors> tensors(layers.size());
  std::ranges::transform(layers, tensors.begin(), tensors_of);
  for (int number = 0; number < kLayerTensors; ++number) {
    const bool exists = std::ranges::any_of(tensors, [&](const Tensors& own) { return own[number] != nullptr; });
    program.places[number] = static_cast<int8_t>(exists ? program.layer_tensors++ : -1);
  }
  for (int phase = 0; phase < kPhases; ++phase) {
    const int8_t* biases = program.places + first_matrix(phase);
    program.shapes[phase].has_biases = *std::max_element(biases, biases + layers[0].phases[phase]->matrices.count) >= 0;
  }

  const int most_layers = std::min(Program::kMaxLayers, Program::kMaxTensors / program.layer_tensors);
  std::vector<Program> programs;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (layer % most_layers == 0) {
      program.first_layer = static_cast<int>(layer);
      program.stream = layers[layer].phases[kQkv]->x.as<float>();
      programs.push_back(program);
    }
    Program& last = programs.back();
    for (int number = 0; number < kLayerTensors; ++number) {
      if (last.places[number] >= 0)
        last.tensors[last.layer_count * last.layer_tensors + last.places[number]] = tensors[layer][number];
    }
    const Attention& job = *layers[layer].attention;
    last.layers[last.layer_count++] = {job.scoring.scale, job.scoring.window, job.batch, job.layer};
  }
  return programs;
}

// All but its buffers.
PhaseShape shape_of(const Projection& job, const PhaseTiling& tiling, int band_rows) {
  const Matrices& matrices = job.matrices;
  const Linear& storage = matrices.parts[0];
  PhaseShape shape{};
  static_cast<PhaseTiling&>(shape) = tiling;
  shape.columns = static_cast<int>(storage.columns);
  for (int part = 0; part < matrices.count; ++part) shape.rows[part] = static_cast<int>(matrices.parts[part].rows);
  shape.outputs = static_cast<int>(matrices.outputs());
  shape.gated = matrices.gated;
  shape.band_shift = std::countr_zero(static_cast<unsigned>(band_rows)) - shape.gated;
  shape.centres = job.norm.centres();
  shape.epsilon = job.norm.epsilon;
  shape.scale = job.scale;
  shape.inverse_columns = 1.0F / static_cast<float>(shape.columns);
  return shape;
}

// The exchange has each product's input, then attention's, then the records of split-KV.
void set_buffers(Program& program, float* exchange) {
  const auto next = [&](int floats) { return std::exchange(exchange, exchange + program.tokens * floats); };
  for (PhaseShape& shape : program.shapes) shape.input = next(shape.columns);
  program.shapes[kQkv].output = next(program.shapes[kQkv].outputs);
  for (const int phase : {kOutput, kUp, kDown})
    program.shapes[phase].output = program.shapes[(phase + 1) % kPhases].input;
  program.records = exchange;
}

int64_t used_floats(const Program& program) {
  const int64_t records = program.plan.splits == 1 ? 0 : program.tokens * program.heads.queries * program.plan.splits;
  return program.records - program.shapes[kQkv].input + records * record_floats(program.heads.size);
}

void set_vector_bytes(Program& program) {
  const auto bytes = [&](int64_t elements) { return static_cast<int>(elements * size_of(program.vector_type)); };
  for (int phase = 0; phase < kPhases; ++phase) {
    const PhaseShape& shape = program.shapes[phase];
    for (int part = 0; part < Matrices::kMaxParts && shape.rows[part] > 0; ++part)
      program.vector_bytes[first_matrix(phase) + part] = bytes(shape.rows[part]);
  }
  std::fill(program.vector_bytes + kLayerMatrices, program.vector_bytes + kHeadNorms,
            bytes(program.shapes[kQkv].columns));
  std::fill(program.vector_bytes + kHeadNorms, program.vector_bytes + kLayerVectors, bytes(program.heads.size));
}

// Its room must leave most of the shared memory to the ring, which limits the largest heads.
DecodePlan attention_plan(const Stack& stack, const Step& step, const GpuLimits& gpu) {
  const int most_floats = gpu.block_shared_bytes / 12;
  const auto plan_for = [&](const Heads& heads) {
    return plan_simt_decode(step.batches[0].cache.data.type, heads, step.tokens(), max_visible(stack, step),
                            gpu.multiprocessors);
  };
  const Heads& heads = stack.heads();
  DecodePlan plan = plan_for(heads);
  if (DecodeRoom::floats(plan, static_cast<int>(heads.size)) > most_floats)
    plan = plan_for({heads.queries, heads.queries, heads.size});
  plan.splits = std::min(plan.splits, most_floats / record_floats(heads.size));
  return plan;
}

// All that the programs depend on, beside the stack.
struct Setting {
  const Batch* batches;
  float* exchange;
  int64_t tokens;
  size_t jobs;
  int32_t batch_count;
  bool has_rope;
  DecodePlan attention;

  bool operator==(const Setting&) const = default;
};

// None if the kernel cannot run the jobs.
std::vector<Program> programs_of(const GpuLimits& gpu, std::span<const Job> jobs, const Setting& setting) {
  const std::vector<LayerJobs> layers = layers_of(jobs);
  if (layers.empty()) return {};
  const auto& [phases, attention] = layers.front();
  Program program{};
  program.tokens = static_cast<int>(setting.tokens);
  program.token_shift = std::bit_width(static_cast<unsigned>(program.tokens - 1));
  program.vector_type = phases[kQkv]->norm.weight.type;
  program.heads = attention->heads;
  program.head_epsilons[0] = attention->scoring.query_norm.epsilon;
  program.head_epsilons[1] = attention->scoring.key_norm.epsilon;
  program.plan = setting.attention;
  program.tasks = program.tokens * program.plan.teams(program.heads) * program.plan.splits;
  program.batches = setting.batches;
  program.rope = attention->rope;

  const LayerWork work{
      {phases[kQkv]->matrices, phases[kOutput]->matrices, phases[kUp]->matrices, phases[kDown]->matrices},
      program.tokens,
      program.tasks,
      attention_bytes(program.plan, static_cast<int>(program.heads.size))};
  if (!beats_separate_kernels(work)) return {};
  const std::optional<Tiling> tiling = plan_tiling(work, gpu);
  if (!tiling) return {};
  for (int phase = 0; phase < kPhases; ++phase)
    program.shapes[phase] = shape_of(*phases[phase], tiling->phases[phase], tiling->band_rows);
  const Linear& storage = phases[kQkv]->matrices.parts[0];
  program.activation = phases[kUp]->activation;
  program.logistic = logistic_of(program.activation);
  program.operand = storage.coded() ? Type::kFloat16 : storage.weight.type;
  program.bits = static_cast<int>(storage.bits());
  program.group_shift = storage.group_shift;
  program.zero_point_mask = storage.zero_point_mask();
  program.code_offset = tiling->format <= Format::kInt8 ? 1U << (program.bits - 1) : 0;
  program.format = tiling->format;
  program.band_rows = tiling->band_rows;
  program.piece_columns = tiling->piece_columns;
  program.ring_bytes = tiling->stages * tiling->stage_bytes;
  program.stages = tiling->stages;
  program.stage_bytes = tiling->stage_bytes;
  program.producers = tiling->producers;
  program.sums = tiling->sums;
  program.room = tiling->room;
  program.ring = tiling->ring;
  set_buffers(program, setting.exchange);
  set_vector_bytes(program);
  program.barrier.threads = kBlockThreads - program.producers * kWarpSize;
  return with_layers(program, layers);
}

}  // namespace

struct ResidentStep::Plans {
  static constexpr size_t kMaxPlans = 16;

  std::vector<std::pair<Setting, std::vector<Program>>> made;  // the oldest first

  const std::vector<Program>& find(const GpuLimits& gpu, std::span<const Job> jobs, const Setting& setting) {
    for (const auto& [known, programs] : made) {
      if (known == setting) return programs;
    }
    if (made.size() == kMaxPlans) made.erase(made.begin());
    return made.emplace_back(setting, programs_of(gpu, jobs, setting)).second;
  }
};

ResidentStep::ResidentStep() : plans_(std::make_unique<Plans>()) {}
ResidentStep::~ResidentStep() = default;

int64_t ResidentStep::exchange_floats(const Stack& stack, int64_t tokens) {
  const Heads& heads = stack.heads();
  const int64_t passed = heads.qkv_width() + heads.width() + 2 * stack.width() + stack.blocks.front().mlp.down.columns;
  return std::min<int64_t>(tokens, kMaxTokens) * passed + split_record_floats(heads, kMaxSplitBlocks, kMaxSimtTeam);
}

bool ResidentStep::try_run(const Launcher& launcher, const Stack& stack, const Step& step, StepStart start,
                           std::span<const Job> blocks, float* exchange) {
  const int64_t tokens = step.tokens();
  if (tokens > kMaxTokens || step.batches[0].decodes != tokens || !is_vectorised(step, stack.heads())) return false;
  const DecodePlan attention = attention_plan(stack, step, launcher.gpu);
  const std::vector<Program>& programs = plans_->find(
      launcher.gpu, blocks,
      {start.batches_copy, exchange, tokens, blocks.size(), step.batch_count, start.rope.out != nullptr, attention});
  if (programs.empty()) return false;

  start.fill = {reinterpret_cast<uint32_t*>(exchange), used_floats(programs.front()), kUnwritten};
  launch_step_start(launcher, start);
  return std::ranges::all_of(programs, [&](const Program& program) { return launch(launcher, program); });
}

}  // namespace opsmith::inference::resident
