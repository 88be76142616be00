#include "bridge/generate.hpp"

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bridge/generation_plan.hpp"
#include "bridge/requests.hpp"
#include "bridge/torch_allocator.hpp"
#include "engine/generation.hpp"
#include "runtime/device.hpp"
#include "runtime/isa.hpp"

namespace opsmith::bridge {
namespace {

struct LentMemory {
  static constexpr const char* kCapsuleName = "opsmith.generation_memory";

  LentMemory(PyObject* allocate, OpsmithDevice device)
      : allocator(std::make_shared<TorchAllocator>(Ref::share(allocate))), buffers(allocator, device) {}

  std::shared_ptr<TorchAllocator> allocator;
  engine::GenerationMemory buffers;
};

class Running {
 public:
  static constexpr const char* kCapsuleName = "opsmith.generation";

  Running(const ModuleState& state, PyObject* model, PyObject* plan, PyObject* memory)
      : kept_(Ref::take(PyTuple_Pack(3, model, plan, memory))),
        memory_(open_capsule<LentMemory>(memory)),
        generation_(std::in_place, to_model(state, model), to_plan(plan), memory_.buffers) {}

  engine::Generation& generation() {
    if (!generation_) raise(PyExc_RuntimeError, "the generation has ended");
    return *generation_;
  }

  // Calls work(generation, resources) without the GIL, on torch's current stream.
  template <class Work>
  void run(ModuleState& state, Work work) {
    const Torch* torch = state.torch();
    if (torch == nullptr) raise(PyExc_RuntimeError, "a generation needs torch to be imported");
    const OpsmithDevice device = memory_.buffers.stream().device();
    void* stream = device.type == OPSMITH_DEVICE_CUDA ? torch->current_stream(device.index) : nullptr;
    const runtime::Resources resources{.isa = runtime::allowed_isa(), .threads = state.threads()};
    engine::Generation& own = generation();
    memory_.allocator->run([&] {
      memory_.buffers.use_stream(stream);
      work(own, resources);
    });
  }

  void end() {
    const ReleasedGil released;
    generation_.reset();
  }

 private:
  Ref kept_;
  LentMemory& memory_;
  std::optional<engine::Generation> generation_;
};

engine::Generation& generation_in(PyObject* capsule) { return open_capsule<Running>(capsule).generation(); }

template <class Counts>
Ref from_counts(const Counts& counts) {
  return to_list(counts, from_count);
}

}  // namespace

Ref generation_memory(PyObject* /*module*/, PyObject* arguments) {
  PyObject* allocate = nullptr;
  const char* device = nullptr;
  if (PyArg_ParseTuple(arguments, "Os", &allocate, &device) == 0) throw PythonError();
  return make_capsule(std::make_unique<LentMemory>(allocate, runtime::parse_device(device)));
}

Ref start_generation(ModuleState& state, PyObject* arguments) {
  PyObject* model = nullptr;
  PyObject* plan = nullptr;
  PyObject* memory = nullptr;
  if (PyArg_ParseTuple(arguments, "OOO", &model, &plan, &memory) == 0) throw PythonError();
  auto running = std::make_unique<Running>(state, model, plan, memory);
  std::vector<int64_t> left;
  running->run(state,
               [&](engine::Generation& own, const runtime::Resources& resources) { left = own.start(resources); });
  return Ref::take(PyTuple_Pack(2, make_capsule(std::move(running)).get(), from_counts(left).get()));
}

Ref advance_generation(ModuleState& state, PyObject* arguments) {
  PyObject* generation = nullptr;
  PyObject* hidden = nullptr;
  PyObject* block_inputs = nullptr;
  if (PyArg_ParseTuple(arguments, "OOO", &generation, &hidden, &block_inputs) == 0) throw PythonError();
  engine::States states{to_address(hidden), to_address(block_inputs)};
  if (hidden != Py_None) states.hidden_type = to_float_type(attribute(hidden, "dtype").get());
  open_capsule<Running>(generation).run(state, [&](engine::Generation& own, const runtime::Resources& resources) {
    own.advance(states, resources);
  });
  return Ref::share(Py_None);
}

Ref pick_tokens(ModuleState& state, PyObject* generation) {
  open_capsule<Running>(generation).run(state, [](engine::Generation& own, const runtime::Resources& resources) {
    own.pick(resources);
  });
  return Ref::share(Py_None);
}

Ref collect_tokens(PyObject* /*module*/, PyObject* generation) {
  engine::Generation& own = generation_in(generation);
  {
    const ReleasedGil released;
    own.collect();
  }
  return Ref::take(PyTuple_Pack(3, from_counts(own.tokens()).get(), from_counts(own.parents()).get(),
                                own.is_finished() ? Py_True : Py_False));
}

Ref stop_rows(PyObject* /*module*/, PyObject* arguments) {
  PyObject* generation = nullptr;
  PyObject* rows = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &generation, &rows) == 0) throw PythonError();
  engine::Generation& own = generation_in(generation);
  for (const int32_t row : to_tokens(rows, "the rows")) own.stop(row);
  return Ref::share(own.is_finished() ? Py_True : Py_False);
}

Ref best_beams(PyObject* /*module*/, PyObject* generation) {
  const std::optional<engine::BeamSearch>& beams = generation_in(generation).beams();
  if (!beams || !beams->is_done()) raise(PyExc_RuntimeError, "no beam search has finished");
  return to_list(beams->best(), [](const engine::Hypothesis& each) {
    return Ref::take(Py_BuildValue("OdO", from_counts(each.tokens).get(), each.score, from_counts(each.rows).get()));
  });
}

Ref generation_pages(PyObject* /*module*/, PyObject* generation) {
  const engine::LockstepBatch& batch = generation_in(generation).batch();
  const engine::TensorView cache = batch.cache().tensor();
  const Ref tables = Ref::take(PyList_New(batch.size()));
  for (int64_t row = 0; row < batch.size(); ++row)
    PyList_SetItem(tables.get(), row, from_counts(batch.pages(row)).release());
  return Ref::take(PyTuple_Pack(4, Ref::take(PyLong_FromVoidPtr(cache.data)).get(), from_counts(cache.shape).get(),
                                from_counts(cache.strides).get(), tables.get()));
}

Ref end_generation(PyObject* /*module*/, PyObject* generation) {
  Ref steps = from_counts(generation_in(generation).batch().steps());
  open_capsule<Running>(generation).end();
  return steps;
}

}  // namespace opsmith::bridge
