#include "bridge/engine_object.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "bridge/loaded_op.hpp"
#include "bridge/quantizing.hpp"
#include "bridge/requests.hpp"
#include "engine/engine.hpp"
#include "engine/loader.hpp"
#include "engine/op_call.hpp"
#include "engine/quantize_checkpoint.hpp"
#include "model/cast.hpp"
#include "probe/driver.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"
#include "runtime/isa.hpp"

namespace opsmith::bridge {
namespace {

struct EngineObject {
  static constexpr const char* kCapsuleName = "opsmith.engine";

  std::shared_ptr<engine::Engine> engine;
  int32_t isa = 0;
};

// The requests of one call. They end with it, so an interrupt at any line of Python leaves none running.
class Submission {
 public:
  static constexpr const char* kCapsuleName = "opsmith.submission";

  Submission(EngineObject owner, std::vector<engine::Request> requests)
      : owner_(std::move(owner)), ids_(owner_.engine->add(std::move(requests))) {}
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;
  ~Submission() { abort(); }

  std::vector<engine::Output> next(const runtime::Threads& threads) const {
    return owner_.engine->next(ids_, {.isa = owner_.isa, .threads = threads});
  }

  int64_t prompt_of(const engine::Output& output) const {
    return std::ranges::lower_bound(ids_, output.request) - ids_.begin();
  }

  void abort(size_t prompt, int32_t sample) const { owner_.engine->abort(ids_.at(prompt), sample); }

  void abort() const {
    for (const engine::RequestId id : ids_) owner_.engine->abort(id);
  }

 private:
  EngineObject owner_;
  std::vector<engine::RequestId> ids_;
};

// As ReleasedGil::with_gil, for a body that may throw.
template <class Body>
void call_back(ReleasedGil& released, Body body) {
  std::exception_ptr thrown;
  released.with_gil([&] {
    try {
      body();
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
  });
  if (thrown) std::rethrow_exception(thrown);
}

void require_device(OpsmithDevice device) {
  if (device.type == OPSMITH_DEVICE_CPU) return;
  const Driver driver = probe_driver();
  if (device.index < std::ssize(driver.gpus)) return;
  runtime::refuse(
      "there is no device " + runtime::device_name(device) + ": " +
      (driver.gpus.empty() ? driver.problem : "the last is cuda:" + std::to_string(driver.gpus.size() - 1)));
}

engine::LoadOptions to_load_options(PyObject* options) {
  engine::LoadOptions load{
      .weights = to_string(attribute(options, "weights").get()),
      .max_model_len = to_optional_count(attribute(options, "max_model_len").get(), "max_model_len")};
  const std::string dtype = to_string(attribute(options, "dtype").get());
  load.dtype = model::float_type_named(dtype);
  if (!load.dtype && dtype != "auto") {
    runtime::refuse("dtype must be float32, float16, bfloat16 or auto, but is " + dtype);
  }
  const Ref calibration = attribute(options, "calibration");
  load.calibrates = calibration.get() != Py_False;
  if (PyList_Check(calibration.get())) {
    load.samples =
        from_items(calibration.get(), [](PyObject* ids) { return to_tokens(ids, "calibration's token ids"); });
  }
  return load;
}

// What the engine's loader takes.
struct Loader {
  engine::LoadOptions options;
  engine::OpProvider provide{};
  engine::LoadProgress progress{};
  std::shared_ptr<runtime::Allocator> allocator;
  runtime::Stream stream;
  runtime::Resources resources;
};

// The arguments of open_engine.
struct Loading {
  Loading(ModuleState& state, PyObject* arguments)
      : resources{.isa = runtime::allowed_isa(), .threads = state.threads()} {
    const char* path = nullptr;
    const char* device_name = nullptr;
    if (PyArg_ParseTuple(arguments, "ysOOO", &path, &device_name, &options, &on_build, &on_stage) == 0) {
      throw PythonError();
    }
    folder = path_from_utf8(path);
    device = runtime::parse_device(device_name);
  }

  // Calls `work` without the GIL.
  void run(const std::function<void(const Loader&)>& work) const {
    engine::LoadOptions load_options = to_load_options(options);
    ReleasedGil released;
    require_device(device);
    Loader loader{.options = std::move(load_options),
                  .allocator = runtime::system_allocator(device),
                  .stream = runtime::Stream(device),
                  .resources = resources};
    loader.resources.stream = loader.stream.handle();
    loader.provide = [&](const std::string& name) {
      std::shared_ptr<const runtime::OpLibrary> op;
      call_back(released, [&] { op = LoadedOp(name, Ref::share(on_build)).library_for(device).shared_from_this(); });
      return op;
    };
    // Seldom, since another thread may hold the GIL for long while it reads the tokenizer.
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kInterval{100};
    auto due = Clock::now() + kInterval;
    loader.options.on_stage = [&](const char* stage, int64_t done, int64_t total) {
      if (done < total && Clock::now() < due) return;
      call_back(released, [&] { report_stage(on_stage, stage, done, total); });
      due = Clock::now() + kInterval;
    };
    loader.progress = [&](int64_t done, int64_t total) { loader.options.on_stage("Loading weights", done, total); };
    work(loader);
  }

  std::filesystem::path folder;
  OpsmithDevice device{};
  runtime::Resources resources;
  PyObject* options = nullptr;
  PyObject* on_build = nullptr;
  PyObject* on_stage = nullptr;
};

engine::EngineOptions to_engine_options(PyObject* options) {
  const auto optional = [&](const char* name) { return to_optional_count(attribute(options, name).get(), name); };
  return {.kv_cache_bytes = optional("kv_cache_memory_bytes"),
          .max_step_tokens = optional("max_num_batched_tokens"),
          .max_sequences = optional("max_num_seqs"),
          .shares_prefixes = is_true(attribute(options, "enable_prefix_caching"))};
}

engine::Request to_engine_request(PyObject* prompt_and_params, const std::string& name) {
  PyObject* prompt = nullptr;
  PyObject* params = nullptr;
  if (PyArg_ParseTuple(prompt_and_params, "OO", &prompt, &params) == 0) throw PythonError();
  engine::Request request{.params = to_sampling_params(params)};
  if (PyBytes_Check(prompt)) {
    request.embeddings = to_embeddings(prompt);
  } else {
    request.tokens = to_tokens(prompt, "the token ids of " + name);
  }
  return request;
}

void set_item(const Ref& dict, const char* name, const Ref& value) {
  if (PyDict_SetItemString(dict.get(), name, value.get()) != 0) throw PythonError();
}

Ref to_dict(std::initializer_list<std::pair<const char*, int64_t>> counts) {
  Ref dict = Ref::take(PyDict_New());
  for (const auto& [name, count] : counts) set_item(dict, name, from_count(count));
  return dict;
}

}  // namespace

Ref gpu_capabilities(PyObject* /*module*/, PyObject* /*arguments*/) {
  const Driver driver = [] {
    const ReleasedGil released;
    return probe_driver();
  }();
  return to_list(driver.gpus, [](const Gpu& gpu) { return from_count(gpu.capability); });
}

Ref check_sampling_params(PyObject* /*module*/, PyObject* params) {
  engine::check(to_sampling_params(params));
  return Ref::share(Py_None);
}

Ref open_engine(ModuleState& state, PyObject* arguments) {
  const Loading loading(state, arguments);
  const engine::EngineOptions options = to_engine_options(loading.options);
  auto opened = std::make_unique<EngineObject>(EngineObject{.engine = nullptr, .isa = loading.resources.isa});
  loading.run([&](const Loader& loader) {
    engine::Model model = engine::load_model(loading.folder, loader.options, loader.provide, *loader.allocator,
                                             loader.resources, loader.progress);
    opened->engine = std::make_shared<engine::Engine>(std::move(model), loader.allocator, loader.stream, options);
  });
  return make_capsule(std::move(opened));
}

Ref quantize_checkpoint(ModuleState& state, PyObject* arguments) {
  const char* file = nullptr;
  PyObject* rest = nullptr;
  if (PyArg_ParseTuple(arguments, "yO!", &file, &PyTuple_Type, &rest) == 0) throw PythonError();
  const Loading loading(state, rest);
  std::string config;
  loading.run([&](const Loader& loader) {
    config = engine::quantize_checkpoint(loading.folder, loader.options, path_from_utf8(file), loader.provide,
                                         *loader.allocator, loader.resources, loader.progress);
  });
  return Ref::take(PyUnicode_FromString(config.c_str()));
}

Ref describe_engine(PyObject* /*module*/, PyObject* engine) {
  const engine::Model& model = open_capsule<EngineObject>(engine).engine->model();
  Ref facts = to_dict({{"width", model.width}, {"vocabulary", model.vocabulary}, {"max_length", model.max_length}});
  set_item(facts, "dtype", interned(name_of(model.type)));
  return facts;
}

Ref engine_stats(PyObject* /*module*/, PyObject* engine) {
  engine::Engine& opened = *open_capsule<EngineObject>(engine).engine;
  const engine::Stats stats = opened.stats();
  Ref counts = to_dict({{"pages_in_use", stats.pages_in_use},
                        {"pages_cached", stats.pages_cached},
                        {"pages_allocated", stats.pages_allocated},
                        {"page_limit", stats.page_limit},
                        {"page_bytes", stats.page_bytes},
                        {"running", stats.running},
                        {"waiting", stats.waiting},
                        {"steps", std::reduce(stats.steps.begin(), stats.steps.end())},
                        {"preemptions", stats.preemptions},
                        {"computed_tokens", stats.computed_tokens},
                        {"prefix_hit_tokens", stats.prefix_hit_tokens}});
  constexpr size_t kResidentPath = 2;
  set_item(counts, "resident_steps", from_count(stats.steps.size() > kResidentPath ? stats.steps[kResidentPath] : 0));
  const engine::OpCaller op(*opened.model().op, {});
  const auto code = std::get<int64_t>(op.call("architecture", engine::OpCaller::view(nullptr, Type::kFloat32, {0})));
  if (code != 0) set_item(counts, "gpu_code", interned(name_of(Architecture{static_cast<int>(code)}).c_str()));
  return counts;
}

Ref submit_requests(PyObject* /*module*/, PyObject* arguments) {
  PyObject* engine = nullptr;
  PyObject* pairs = nullptr;
  if (PyArg_ParseTuple(arguments, "OO!", &engine, &PyTuple_Type, &pairs) == 0) throw PythonError();
  const auto& owner = open_capsule<EngineObject>(engine);
  std::vector<engine::Request> requests;
  requests.reserve(static_cast<size_t>(PyTuple_Size(pairs)));
  for (Py_ssize_t index = 0; index < PyTuple_Size(pairs); ++index) {
    requests.push_back(to_engine_request(PyTuple_GetItem(pairs, index), "prompt " + std::to_string(index)));
  }
  return make_capsule([&] {
    const ReleasedGil released;
    return std::make_unique<Submission>(owner, std::move(requests));
  }());
}

Ref next_outputs(ModuleState& state, PyObject* submission) {
  const auto& requests = open_capsule<Submission>(submission);
  const std::vector<engine::Output> outputs = [&, threads = state.threads()] {
    const ReleasedGil released;
    return requests.next(threads);
  }();
  return to_list(outputs, [&](const engine::Output& each) { return from_output(each, requests.prompt_of(each)); });
}

Ref abort_sample(PyObject* /*module*/, PyObject* arguments) {
  PyObject* submission = nullptr;
  Py_ssize_t prompt = 0;
  int sample = 0;
  if (PyArg_ParseTuple(arguments, "Oni", &submission, &prompt, &sample) == 0) throw PythonError();
  open_capsule<Submission>(submission).abort(static_cast<size_t>(prompt), sample);
  return Ref::share(Py_None);
}

Ref abort_submission(PyObject* /*module*/, PyObject* submission) {
  open_capsule<Submission>(submission).abort();
  return Ref::share(Py_None);
}

}  // namespace opsmith::bridge
