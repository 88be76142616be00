// A grouped GEMM, on the kernels of an ordinary projection. Each chosen expert and its slots are one Projection.
//
// An expert is often too small to wake all threads for. So the experts share one parallel region, in which a task is
// some rows of one expert, and gathers and packs that expert's inputs for itself. An output's value does not depend on
// how the rows are cut, and so not on the number of threads.
#include <algorithm>
#include <functional>
#include <vector>

#include "backend.hpp"
#include "cpu/projection.hpp"

namespace opsmith::inference {
namespace {

// An expert with more inputs than this, which would not stay in one core's L2 cache, gets all the threads instead.
constexpr int64_t kMaxTaskInputs = int64_t{1} << 18;

// One expert's slots.
struct Group {
  int32_t expert;
  int64_t first_slot;
  int64_t tokens;
  MatrixKernel kernel;

  int64_t row_unit() const { return kernel.gemm == nullptr ? kTileRows : kernel.gemm->strip_rows; }

  // The time of a row, roughly. Reading it costs as much as a few tokens, and a GEMM's vector of tokens as much as the
  // number from which it beats the GEMV.
  int64_t cost() const {
    constexpr int64_t kCostOfReading = 4;
    return kCostOfReading +
           (kernel.gemm == nullptr ? tokens : kernel.gemm->min_tokens * ceil_div(tokens, kernel.gemm->group_tokens));
  }
};

struct Task {
  const Group* group;
  int64_t begin;
  int64_t end;
};

class GroupedProduct {
 public:
  // The job's x is already normalised.
  GroupedProduct(const Context& context, const GroupedProjection& job, Type model_type, Scratch& scratch)
      : context_(context),
        kernels_(kernels_for(context)),
        job_(job),
        shape_(job.matrices.first.parts[0]),
        model_type_(model_type),
        scratch_(scratch) {}

  void run() const {
    std::vector<Group> small;
    int64_t first = 0;
    for (int32_t expert = 0; expert < job_.matrices.experts; first = job_.ends[expert++]) {
      Group group{expert, first, job_.ends[expert] - first, {}};
      if (group.tokens == 0) continue;
      // Column-major weights are read fastest by split-K, which has regions of its own.
      if (shape_.column_major || group.tokens * shape_.columns > kMaxTaskInputs) {
        run_alone(group);
      } else {
        group.kernel = kernel_for(context_, projection_of(group, nullptr), model_type_);
        small.push_back(group);
      }
    }
    if (!small.empty()) run_together(small);
  }

 private:
  Projection projection_of(const Group& group, float* x) const {
    Projection projection{job_.matrices.first,
                          {},
                          {x},
                          group.tokens,
                          job_.activation,
                          nullptr,
                          job_.out + group.first_slot * shape_.rows,
                          job_.may_round_inputs};
    for (int part = 0; part < projection.matrices.count; ++part)
      projection.matrices.parts[part] = job_.matrices.of(group.expert, part);
    return projection;
  }

  Floats input_of(int64_t slot) const {
    return job_.x + (job_.slot_tokens == nullptr ? slot : job_.slot_tokens[slot]) * shape_.columns;
  }

  // 0 if the kernels can read the group's inputs where they lie.
  int64_t gathered_floats(const Group& group) const {
    const bool is_ready = job_.x.type == Type::kFloat32 && (job_.slot_tokens == nullptr || group.tokens == 1);
    return is_ready ? 0 : round_up(group.tokens * shape_.columns, Buffer::kLineFloats);
  }

  void gather(const Group& group, int64_t token, float* gathered) const {
    kernels_.convert(input_of(group.first_slot + token), {gathered + token * shape_.columns}, shape_.columns);
  }

  void run_alone(const Group& group) const {
    auto* x = input_of(group.first_slot).as<float>();
    if (const int64_t floats = gathered_floats(group); floats > 0) {
      x = scratch_.gathered.reserve(floats);
      for_each(context_, group.tokens, shape_.columns, [&](int64_t token) { gather(group, token, x); });
    }
    project(context_, projection_of(group, x), model_type_, scratch_);
  }

  void run_together(std::vector<Group>& groups) const {
    constexpr int64_t kTaskBytes = 131072;  // a smaller task is over before its streams reach full speed
    constexpr int64_t kMaxRounds = 8;
    std::ranges::sort(groups, std::greater{}, &Group::tokens);
    int64_t cost = 0;
    int64_t tokens = 0;
    int64_t floats = 0;
    for (const Group& group : groups) {
      cost += group.cost();
      tokens += group.tokens;
      floats = std::max(floats, gathered_floats(group) + kernel_floats(group));
    }
    const int64_t rows = job_.matrices.first.count * shape_.rows;
    const int64_t threads = threads_for(context_, tokens * rows * shape_.columns);
    const int64_t bytes = std::ssize(groups) * rows * shape_.row_bytes();
    const int64_t rounds = threads == 1 ? 1 : std::clamp<int64_t>(bytes / threads / kTaskBytes, 1, kMaxRounds);

    std::vector<Task> tasks;
    for (const Group& group : groups) {
      const int64_t unit = group.row_unit();
      const int64_t count = std::min(ceil_div(threads * rounds * group.cost(), cost), ceil_div(shape_.rows, unit));
      for (int64_t index = 0; index < count; ++index)
        tasks.push_back({&group, cut_at(index, count, shape_.rows, unit), cut_at(index + 1, count, shape_.rows, unit)});
    }
    const PerThread memory(scratch_.per_thread, threads, floats);
    run_tasks(context_, std::ssize(tasks), threads,
              [&](int64_t index, int64_t thread) { run_task(tasks[static_cast<size_t>(index)], memory.of(thread)); });
  }

  static int64_t block_rows(const GemmKernels& gemm) { return kGemmRows / gemm.strip_rows * gemm.strip_rows; }

  // What a task needs behind its gathered inputs.
  int64_t kernel_floats(const Group& group) const {
    const auto [gemm, integer_gemv] = group.kernel;
    if (gemm == nullptr) return integer_gemv == nullptr ? 0 : group.tokens * gemv_input_words(shape_.columns);
    const PackedInputs inputs = packed_inputs_of(*gemm, shape_, group.tokens);
    return round_up(words_of(inputs), Buffer::kLineFloats) + task_floats(*gemm, inputs, block_rows(*gemm));
  }

  void run_task(const Task& task, float* memory) const {
    const Group& group = *task.group;
    const int64_t gathered = gathered_floats(group);
    for (int64_t token = 0; gathered > 0 && token < group.tokens; ++token) gather(group, token, memory);
    float* x = gathered > 0 ? memory : input_of(group.first_slot).as<float>();
    memory += gathered;
    const Projection projection = projection_of(group, x);
    if (group.kernel.gemm != nullptr) return run_gemm(*group.kernel.gemm, projection, task, memory);

    const IntegerKernels* integers = group.kernel.integer_gemv;
    if (integers != nullptr) integers->quantize(shape_, x, group.tokens, memory);
    for_parts(projection, task.begin, task.end, [&](const Product& part, int64_t begin, int64_t end) {
      integers == nullptr ? kernels_.gemv(part, {begin, end}) : integers->gemv(part, memory, {begin, end});
    });
  }

  void run_gemm(const GemmKernels& gemm, const Projection& projection, const Task& task, float* memory) const {
    PackedInputs inputs = packed_inputs_of(gemm, shape_, projection.tokens);
    inputs.words = memory;
    for (int64_t index = 0, chunks = inputs.chunks(); index < inputs.groups * chunks; ++index)
      gemm.pack_inputs(shape_, projection.x.as<float>(), inputs, index / chunks, index % chunks);
    float* scratch = memory + round_up(words_of(inputs), Buffer::kLineFloats);
    for (int64_t row = task.begin; row < task.end; row += block_rows(gemm)) {
      for (int64_t first = 0; first < inputs.groups; first += gemm.max_groups) {
        const int64_t groups = std::min(gemm.max_groups, inputs.groups - first);
        for_parts(projection, row, std::min(row + block_rows(gemm), task.end),
                  [&](const Product& part, int64_t begin, int64_t end) {
                    gemm.multiply(part, inputs, {begin, end - begin, first, groups, scratch});
                  });
      }
    }
  }

  const Context& context_;
  const CpuKernels& kernels_;
  const GroupedProjection& job_;
  const Linear& shape_;  // and storage, of every matrix
  Type model_type_;
  Scratch& scratch_;
};

// Returns the last end.
int64_t check_groups(const GroupedProjection& job) {
  int64_t first = 0;
  for (int32_t expert = 0; expert < job.matrices.experts; first = job.ends[expert++]) {
    const int64_t last = std::min(first + job.max_group, job.slots);
    require(job.ends[expert] >= first && job.ends[expert] <= last, "ends[", expert, "] must be from ", first, " to ",
            last, ", but is ", job.ends[expert]);
  }
  for (int64_t slot = 0; job.slot_tokens != nullptr && slot < first; ++slot) {
    require(job.slot_tokens[slot] >= 0 && job.slot_tokens[slot] < job.x_rows, "slot_tokens[", slot, "] is ",
            job.slot_tokens[slot], ", but x has ", job.x_rows, " rows");
  }
  return first;
}

}  // namespace

void project(const Context& context, const GroupedProjection& job, Type model_type, Scratch& scratch) {
  GroupedProjection normed = job;
  if (job.norm.weight) {
    normed.x = {scratch.normed.reserve(job.x_rows * job.norm.width)};
    run(context, Normalization{job.norm, job.x.as<float>(), {}, job.x_rows, normed.x});
  }
  GroupedProduct(context, normed, model_type, scratch).run();
}

void run(const Context& context, const GroupedProjection& job, float* /*workspace*/) {
  const int64_t outputs = check_groups(job) * job.matrices.first.outputs();
  Scratch scratch;
  if (!job.matrices.first.gated || job.out.type == Type::kFloat32) return project(context, job, job.out.type, scratch);
  // A gate's outputs wait in `out`, and must not be rounded there.
  Buffer outputs_in_float32;
  GroupedProjection wide = job;
  wide.out = {outputs_in_float32.reserve(outputs)};
  project(context, wide, job.out.type, scratch);
  kernels_for(context).convert(wide.out, job.out, outputs);
}

}  // namespace opsmith::inference
