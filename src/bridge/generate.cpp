#include "bridge/generate.hpp"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bridge/handle_object.hpp"
#include "bridge/requests.hpp"
#include "engine/engine.hpp"
#include "model/cast.hpp"
#include "runtime/call_error.hpp"
#include "runtime/isa.hpp"

namespace opsmith::bridge {
namespace {

// For a scope, whether or not the thread has it already.
class HeldGil {
 public:
  HeldGil() = default;
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

// The engine's calls of Python. It turns a failure into failed outputs, so the exception itself is kept here: a caller
// expects torch's own for a lack of memory.
class TorchCallbacks : public runtime::Allocator {
 public:
  explicit TorchCallbacks(PyObject* loop) : allocate_(attribute(loop, "allocate")), noise_(attribute(loop, "noise")) {}

  runtime::Buffer allocate(size_t bytes) override { return buffer(bytes, Py_False); }
  runtime::Buffer allocate_host(size_t bytes) override { return buffer(bytes, Py_True); }
  // torch says when there is no more.
  size_t available() override { return size_t{1} << 44; }

  bool has_noise() const { return noise_.get() != Py_None; }
  const float* noise(int64_t draw) {
    const HeldGil gil;
    return static_cast<const float*>(
        to_pointer(kept_failure(PyObject_CallFunction(noise_.get(), "L", static_cast<long long>(draw))).get()));
  }

  // Call it with the GIL held. It throws if a callback has raised an error, unless that was for memory which the engine
  // has done without.
  void raise_kept(bool has_failed) {
    if (!type_) return;
    PyErr_Restore(type_.release(), value_.release(), traceback_.release());
    // torch reports a lack of memory as a RuntimeError. A signal's handler may raise anything.
    if (has_failed || PyErr_ExceptionMatches(PyExc_RuntimeError) == 0) throw PythonError();
    PyErr_Clear();
  }

 private:
  Ref kept_failure(PyObject* result) {
    if (result != nullptr) return Ref::take(result);
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    const auto own = [](PyObject* object) { return object == nullptr ? Ref() : Ref::take(object); };
    type_ = own(type);
    value_ = own(value);
    traceback_ = own(traceback);
    throw runtime::CallError(OPSMITH_OUT_OF_MEMORY, "torch has raised an error");
  }

  runtime::Buffer buffer(size_t bytes, PyObject* on_host) {
    const HeldGil gil;
    const auto size = static_cast<unsigned long long>(bytes) + runtime::kBufferAlignment;
    Ref pair = kept_failure(PyObject_CallFunction(allocate_.get(), "KO", size, on_host));
    void* start = to_pointer(PyTuple_GetItem(pair.get(), 1));
    size_t room = size;
    std::align(runtime::kBufferAlignment, bytes, start, room);
    return {static_cast<std::byte*>(start), [owner = pair.release()](std::byte* /*start*/) {
              const HeldGil held;
              Py_DecRef(owner);
            }};
  }

  Ref allocate_;
  Ref noise_;
  Ref type_;
  Ref value_;
  Ref traceback_;
};

template <class Convert>
auto each_of(const Ref& sequence, Convert convert) {
  const Ref items = Ref::take(PySequence_Tuple(sequence.get()));
  std::vector<decltype(convert(nullptr))> converted;
  converted.reserve(static_cast<size_t>(PyTuple_Size(items.get())));
  for (Py_ssize_t index = 0; index < PyTuple_Size(items.get()); ++index)
    converted.push_back(convert(PyTuple_GetItem(items.get(), index)));
  return converted;
}

Type float_type_of(PyObject* loop, const char* name) {
  const std::optional<Type> type = model::float_type_named(to_string(attribute(loop, name).get()));
  if (!type) raise(PyExc_TypeError, std::string("the loop's ") + name + " must be a float type");
  return *type;
}

// The loop keeps the handle alive.
engine::Model model_of_loop(const ModuleState& state, PyObject* loop) {
  const runtime::OwnedHandle* handle = unwrap_handle(state.handle_type(), attribute(loop, "handle").get());
  if (handle == nullptr) raise(PyExc_TypeError, "the loop's handle must be a language model's");
  const auto count = [&](const char* name) { return to_count(attribute(loop, name).get(), name); };
  engine::Model model{.op = handle->library(),
                      .handle = {handle, [](const runtime::OwnedHandle* /*borrowed*/) {}},
                      .layers = count("layers"),
                      .key_heads = count("key_heads"),
                      .head_size = count("head_size"),
                      .width = count("width"),
                      .vocabulary = count("vocabulary"),
                      .embeddings = count("embeddings"),
                      .type = float_type_of(loop, "dtype"),
                      .window = count("window"),
                      .max_length = count("max_length")};
  auto frequencies = each_of(attribute(loop, "frequencies"),
                             [](PyObject* each) { return static_cast<float>(PyFloat_AsDouble(each)); });
  if (!frequencies.empty())
    model.rope.emplace(std::move(frequencies), PyFloat_AsDouble(attribute(loop, "amplitude").get()));
  return model;
}

std::vector<engine::Request> requests_of_loop(PyObject* loop) {
  const engine::SamplingParams params = to_sampling_params(attribute(loop, "params").get());
  int64_t row = 0;
  return each_of(attribute(loop, "prompts"), [&](PyObject* prompt) {
    return engine::Request{.tokens = to_tokens(attribute(prompt, "tokens").get(), "the token ids"),
                           .embeddings = to_embeddings(attribute(prompt, "embeddings").get()),
                           .params = params,
                           .first_position = to_count(attribute(prompt, "first_position").get(), "first_position"),
                           .also_penalized = to_tokens(attribute(prompt, "also_penalized").get(), "the token ids"),
                           .noise_row = row++,
                           // As torch.argmax does.
                           .allows_invalid_scores = params.temperature == 0};
  });
}

// The new tokens as transformers lays them out: a row for each step, in which a sequence that has stopped has padding.
class TokenRows {
 public:
  TokenRows(size_t sequences, int64_t pad_token) : lengths_(sequences), running_(sequences), pad_token_(pad_token) {}

  bool is_running() const { return running_ > 0; }
  bool have_all_stopped() const { return stopped_ == lengths_.size(); }

  void add(size_t sequence, const engine::Output& output) {
    if (!output.token)
      throw runtime::CallError(output.status == OPSMITH_OUT_OF_MEMORY ? output.status : OPSMITH_FAILED,
                               "cannot sample: " + output.error);
    const size_t step = lengths_[sequence]++;
    if (step == rows_.size()) rows_.push_back({std::vector(lengths_.size(), pad_token_)});
    rows_[step].tokens[sequence] = *output.token;
    ++rows_[step].given;
    if (output.finish == engine::Finish::kNone) return;
    ++rows_[step].ended;
    --running_;
    if (output.finish == engine::Finish::kStop) ++stopped_;
  }

  // The next row as a list, or null until every sequence has reached it.
  Ref take() {
    if (taken_ == rows_.size() || rows_[taken_].given + ended_before_ < lengths_.size()) return {};
    const Row row = std::move(rows_[taken_++]);
    ended_before_ += row.ended;
    return to_list(row.tokens, from_count);
  }

 private:
  struct Row {
    std::vector<int64_t> tokens;
    size_t given = 0;
    size_t ended = 0;
  };

  std::vector<Row> rows_;
  std::vector<size_t> lengths_;
  size_t running_;
  size_t stopped_ = 0;
  size_t taken_ = 0;
  size_t ended_before_ = 0;
  int64_t pad_token_;
};

}  // namespace

Ref generate(ModuleState& state, PyObject* loop) {
  engine::Model model = model_of_loop(state, loop);
  std::vector<engine::Request> requests = requests_of_loop(loop);
  const auto callbacks = std::make_shared<TorchCallbacks>(loop);
  engine::EngineOptions options{.shares_prefixes = false,
                                .logits_type = float_type_of(loop, "logits_dtype"),
                                .stable_sort = is_true(attribute(loop, "stable_sort")),
                                .lockstep = true};
  if (callbacks->has_noise()) {
    options.noise = [&](int64_t draw) { return callbacks->noise(draw); };
    options.noise_rows = std::ssize(requests);
  }
  const OpsmithDevice device = model.op->device();
  const Torch* torch = state.torch();
  if (torch == nullptr) raise(PyExc_RuntimeError, "generate needs torch to be imported");
  const runtime::Stream stream(device,
                               device.type == OPSMITH_DEVICE_CUDA ? torch->current_stream(device.index) : nullptr);
  const runtime::Resources resources{.isa = runtime::allowed_isa(), .threads = state.threads()};

  TokenRows rows(requests.size(), to_count(attribute(loop, "pad_token").get(), "pad_token"));
  engine::Engine engine(std::move(model), callbacks, stream, options);
  const std::vector<engine::RequestId> ids = engine.add(std::move(requests));
  const Ref on_tokens = attribute(loop, "on_tokens");
  while (rows.is_running()) {
    std::vector<engine::Output> outputs;
    try {
      const ReleasedGil released;
      outputs = engine.next(ids, resources);
    } catch (const runtime::CallError&) {
      callbacks->raise_kept(true);
      throw;
    }
    callbacks->raise_kept(std::ranges::any_of(outputs, [](const engine::Output& each) { return !each.token; }));
    if (PyErr_CheckSignals() != 0) throw PythonError();
    for (const engine::Output& output : outputs)
      rows.add(static_cast<size_t>(std::ranges::lower_bound(ids, output.request) - ids.begin()), output);
    while (const Ref row = rows.take()) call(on_tokens, row.get());
  }
  return Ref::take(Py_BuildValue("OO", rows.have_all_stopped() ? Py_True : Py_False,
                                 to_list(engine.stats().steps, from_count).get()));
}

}  // namespace opsmith::bridge
