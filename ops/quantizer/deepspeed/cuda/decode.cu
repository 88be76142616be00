// Decodes in runs of eight values where a job's sizes and alignment allow it, and otherwise one value at a time.
#include "common/launch.cuh"
#include "deepspeed/cuda/runs.cuh"

namespace opsmith::deepspeed {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr int kRunsInThread = 4;

template <int Bits, bool Signed>
__global__ void __launch_bounds__(kThreads) decode_runs(const DecodeJob job, uint32_t runs, Divisor by_runs_in_group) {
  const uint32_t first = blockIdx.x * (kThreads * kRunsInThread) + threadIdx.x;
  Codes<Bits, kRun> codes[kRunsInThread];
  Params params[kRunsInThread];
#pragma unroll
  for (int next = 0; next < kRunsInThread; ++next) {
    const uint32_t run = min(first + next * kThreads, runs - 1);
    const uint32_t group = by_runs_in_group.divide(run);
    codes[next] = reinterpret_cast<const Codes<Bits, kRun>*>(job.codes)[run];
    params[next] =
        Signed ? job.coding.read(job.params, group) : Params{widen(job.scales[group]), widen(job.minima[group])};
  }
#pragma unroll
  for (int next = 0; next < kRunsInThread; ++next) {
    float values[kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const float code = codes[next].template at<Signed>(at);
      values[at] = Signed ? params[next].decode(code) : decode_unsigned(code, params[next].step, params[next].offset);
    }
    const Floats out{job.out.data, Signed ? job.out.type : Type::kFloat16};
    if (first + next * kThreads < runs) write_run(out, first + next * kThreads, values);
  }
}

__global__ void __launch_bounds__(kThreads) decode_values(const DecodeJob job) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < job.groups.values(); at += stride) {
    const int64_t group = at / job.groups.length;
    if (job.scales == nullptr) {
      job.out.set(at, job.coding.read(job.params, group).decode(job.coding.code(job.codes, at)));
    } else {
      const auto code = static_cast<float>(job.coding.unsigned_code(job.codes, at));
      job.out.set(at, decode_unsigned(code, widen(job.scales[group]), widen(job.minima[group])));
    }
  }
}

}  // namespace

void run(const Context& context, const DecodeJob& job) {
  const Launcher launcher(context);
  const int64_t runs = job.groups.values() / kRun;
  if (job.groups.length % kRun != 0 || runs > kMostRuns || !is_aligned(job.codes, job.coding.bytes_for(kRun)) ||
      !is_aligned(job.out.data, 16)) {
    constexpr int64_t kMostBlocks = 1 << 12;
    const int64_t blocks = ceil_div<int64_t>(job.groups.values(), kThreads);
    return launcher.launch(decode_values,
                           {static_cast<unsigned>(blocks < kMostBlocks ? blocks : kMostBlocks), kThreads}, job);
  }
  const auto of_signed = job.coding.bits == 4 ? decode_runs<4, true> : decode_runs<8, true>;
  const auto of_unsigned = job.coding.bits == 4 ? decode_runs<4, false> : decode_runs<8, false>;
  launcher.launch(job.scales == nullptr ? of_signed : of_unsigned,
                  {static_cast<unsigned>(ceil_div<int64_t>(runs, kThreads * kRunsInThread)), kThreads}, job,
                  static_cast<uint32_t>(runs), Divisor(job.groups.length / kRun));
}

}  // namespace opsmith::deepspeed
