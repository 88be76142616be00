// The assertion below checks the caller's data, so it stays in release builds.
#undef NDEBUG
#include <cassert>

#include "backend.hpp"
#include "common/launch.cuh"
#include "cuda/batch.cuh"
#include "cuda/fetched.cuh"

namespace opsmith::optimizer {
namespace {

// A Slot in as few bytes as will do, since they decide how many fit in a launch.
struct Packed {
  void* data[kRoles];
  const void* step;
  int64_t count;
  uint16_t types[kRoles];
  int32_t place : 31;
  uint32_t aligned : 1;  // every array, to a quad

  __device__ __forceinline__ Floats array(int role) const { return {data[role], static_cast<Type>(types[role])}; }
};

Packed pack(const Slot& slot, size_t place) {
  Packed packed{{}, slot.step, slot.count, {}, static_cast<int32_t>(place), true};
  for (int role = 0; role < kRoles; ++role) {
    packed.data[role] = slot.arrays[role].data;
    packed.types[role] = static_cast<uint16_t>(slot.arrays[role].type);
    if (!slot.arrays[role].aligned_to(kQuad)) packed.aligned = false;
  }
  return packed;
}

template <Rule Chosen>
class Stepper {
 public:
  __device__ __forceinline__ Stepper(const Settings& settings, const Packed& slot)
      : settings_(settings),
        slot_(slot),
        key_(rounding_key(settings, slot.place, settings.step_number(slot.step))),
        with_(coefficients_at(settings, static_cast<float>(settings.step_number(slot.step)))) {}

  // Steps Count elements from `index` on. offset(role) is where they lie in that array.
  template <int Count, class Offset>
  __device__ __forceinline__ void run(int64_t index, Offset offset) const {
    const bool has_master = slot_.data[kMaster] != nullptr;
    const bool reads_param = !has_master || !settings_.trust_masters;
    const auto is_read = [&](int role) {
      return role == kParam ? reads_param : role == kMaster ? has_master : role == kGrad || keeps(Chosen, role);
    };
    Fetched<Count> fetched[kRoles];
    float values[kRoles][Count];
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      if (is_read(role)) fetched[role].fetch(array(role), offset(role));
    }
#pragma unroll
    for (int role = 0; role < kRoles; ++role) fetched[role].widen_into(values[role], array(role).type);

    if (has_master) take_masters(values[kMaster], values[kParam], reads_param);
#pragma unroll
    for (int lane = 0; lane < Count; ++lane) {
      update<Chosen>(with_, values[kGrad][lane], values[kParam][lane], values[kFirst][lane], values[kSecond][lane],
                     values[kPeak][lane]);
    }
    if (has_master) Fetched<Count>::put(array(kMaster), offset(kMaster), values[kParam]);
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      if (role != kParam && !keeps(Chosen, role)) continue;
      if (settings_.stochastic() && array(role).type == Type::kBfloat16 && !(role == kParam && has_master)) {
        round(values[role], role, index);
      }
      Fetched<Count>::put(array(role), offset(role), values[role]);
    }
  }

 private:
  __device__ __forceinline__ Floats array(int role) const {
    return role == kMaster ? Floats{slot_.data[kMaster], Type::kFloat32} : slot_.array(role);
  }

  template <int Count>
  __device__ __forceinline__ void take_masters(const float (&masters)[Count], float (&params)[Count],
                                               bool may_be_edited) const {
    with_element(array(kParam).type, [&](auto element) {
#pragma unroll
      for (int lane = 0; lane < Count; ++lane) {
        const float rounded = widen(round_to<decltype(element)>(masters[lane]));
        params[lane] = may_be_edited ? follow_edit(masters[lane], rounded, params[lane]) : masters[lane];
      }
    });
  }

  template <int Count>
  __device__ __forceinline__ void round(float (&values)[Count], int role, int64_t index) const {
    const RandomKey key = key_.with(role).around(index);
#pragma unroll
    for (int lane = 0; lane < Count; ++lane) {
      values[lane] = round_stochastically(values[lane], key.draw(static_cast<uint32_t>(index) + lane));
    }
  }

  const Settings& settings_;
  const Packed& slot_;
  RandomKey key_;
  Coefficients with_;
};

// The batches of a step are independent, and one of small tensors is over before it has filled the GPU. So from sm_90
// on each starts while those before it still run (programmatic dependent launch). Every thread of such a kernel makes
// one of these. One of them waits at the end, so that a batch is complete only once all before it are.
struct OverlappedBatch {
  __device__ __forceinline__ OverlappedBatch() { let_next_kernel_start(); }
  __device__ __forceinline__ ~OverlappedBatch() {
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) wait_for_earlier_kernels();
  }
};

// Before CUDA 12.3, a graph cannot capture an overlapped launch.
bool can_overlap() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "querying the driver");
  return std::min(driver, CUDART_VERSION) >= 12030;
}

template <Rule Chosen>
__global__ void __launch_bounds__(kThreads, 4)
    step_flat(const __grid_constant__ Settings settings, const __grid_constant__ Batch<Packed> batch) {
  const OverlappedBatch overlapped;
  if (settings.skipped()) return;
  const int item = batch.find(blockIdx.x);
  const Packed& slot = batch.items[item];
  const Stepper<Chosen> stepper(settings, slot);
  const int64_t begin = int64_t{blockIdx.x - batch.chunks_before(item)} * kChunk;
  const int length = static_cast<int>(min(slot.count - begin, int64_t{kChunk}));
  const int in_quads = slot.aligned ? length / kQuad * kQuad : 0;
#pragma unroll 1
  for (int at = threadIdx.x * kQuad; at < in_quads; at += kThreads * kQuad) {
    stepper.template run<kQuad>(begin + at, [&](int) { return begin + at; });
  }
#pragma unroll 1
  for (int at = in_quads + threadIdx.x; at < length; at += kThreads) {
    stepper.template run<1>(begin + at, [&](int) { return begin + at; });
  }
}

template <Rule Chosen>
__global__ void __launch_bounds__(kThreads)
    step_strided(const __grid_constant__ Settings settings, const __grid_constant__ Packed slot,
                 const __grid_constant__ Layouts layouts) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (settings.skipped() || index >= slot.count) return;
  __shared__ int64_t offsets[kRoles][kThreads];
#pragma unroll 1
  for (int role = 0; role < kRoles; ++role) offsets[role][threadIdx.x] = layouts.of[role].offset(index);
  Stepper<Chosen>(settings, slot).template run<1>(index, [&](int role) { return offsets[role][threadIdx.x]; });
}

// A kernel of its own, because every block of a parameter must see the same count.
template <class Number>
__global__ void count_step(const __grid_constant__ Settings settings, const __grid_constant__ Batch<Number*> steps) {
  const OverlappedBatch overlapped;
  Number& count = *steps.items[threadIdx.x];
  assert(can_raise(count) && "a step count must be 0 or more, and in float32 below 16777216");
  if (!settings.skipped()) count += 1;
}

template <class Number>
void count_steps(Launcher launcher, const Settings& settings, std::span<const Slot> slots) {
  const auto launch = [&](const Batch<Number*>& batch) {
    launcher.overlapped(count_step<Number>, {1, static_cast<unsigned>(batch.size)}, settings, batch);
    launcher.may_overlap = can_overlap();
  };
  Batcher<Number*, decltype(launch)> batcher(launch);
  for (const Slot& slot : slots) {
    if (slot.step != nullptr) batcher.add(static_cast<Number*>(slot.step), 0);
  }
  batcher.finish();
}

template <Rule Chosen>
void launch_steps(Launcher launcher, const Settings& settings, std::span<const Slot> slots) {
  const auto launch = [&](const Batch<Packed>& batch) {
    launcher.overlapped(step_flat<Chosen>, {batch.chunks(), kThreads}, settings, batch);
    launcher.may_overlap = can_overlap();
  };
  Batcher<Packed, decltype(launch)> batcher(launch);
  for (size_t place = 0; place < slots.size(); ++place) {
    const Slot& slot = slots[place];
    if (slot.layouts) {
      const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(slot.count, kThreads));
      step_strided<Chosen><<<blocks, kThreads, 0, launcher.stream>>>(settings, pack(slot, place), *slot.layouts);
    } else if (slot.count > 0) {
      batcher.add(pack(slot, place), slot.count);
    }
  }
  batcher.finish();
}

}  // namespace

void check_counts(const Settings& /*settings*/, std::span<const Slot> /*slots*/) {}

void step_slots(const Context& context, const Settings& settings, std::span<const Slot> slots) {
  // Each gets its own copy, so the first count and the first step wait for all that came before them.
  const Launcher launcher(context);
  with_count_type(settings, [&](auto number) { count_steps<decltype(number)>(launcher, settings, slots); });
  with_rule(settings.rule, [&](auto rule) { launch_steps<decltype(rule)::value>(launcher, settings, slots); });
  check(cudaGetLastError(), "launching the optimizer's step");
}

}  // namespace opsmith::optimizer
