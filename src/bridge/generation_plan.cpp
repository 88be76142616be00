#include "bridge/generation_plan.hpp"

#include <string>
#include <vector>

#include "bridge/handle_object.hpp"
#include "bridge/requests.hpp"
#include "model/cast.hpp"

namespace opsmith::bridge {
namespace {

// An object's attributes, by their types.
class Fields {
 public:
  explicit Fields(PyObject* object) : object_(object) {}

  Ref get(const char* name) const { return attribute(object_, name); }
  bool flag(const char* name) const { return is_true(get(name)); }
  int64_t count(const char* name) const { return to_count(get(name).get(), name); }
  std::optional<int64_t> optional_count(const char* name) const { return to_optional_count(get(name).get(), name); }
  double real(const char* name) const { return to_real(get(name).get(), name); }
  std::vector<int32_t> tokens(const char* name) const { return to_tokens(get(name).get(), "the token ids"); }
  float* floats(const char* name) const { return static_cast<float*>(to_address(get(name).get())); }

  template <class Item>
  std::vector<Item> list(const char* name, Item (*convert)(const Fields&)) const {
    return from_items(get(name).get(), [&](PyObject* item) { return convert(Fields(item)); });
  }

 private:
  PyObject* object_;
};

engine::Prompt to_prompt(const Fields& prompt) {
  return {.length = prompt.count("length"),
          .tokens = prompt.tokens("tokens"),
          .embeddings = prompt.floats("embeddings"),
          .penalized = prompt.tokens("penalized"),
          .spared = prompt.count("spared"),
          .copies = prompt.count("copies"),
          .next_position = prompt.optional_count("next_position")};
}

engine::Ban to_ban(const Fields& ban) { return {ban.tokens("tokens"), ban.count("first"), ban.count("end")}; }

engine::Rules to_rules(const Fields& rules) {
  return {.bans = rules.list("bans", to_ban),
          .repetition_penalty = rules.real("penalty"),
          .temperature = rules.real("temperature"),
          .min_p = rules.real("min_p"),
          .top_k = rules.count("top_k"),
          .top_p = rules.real("top_p"),
          .min_kept = rules.count("min_kept")};
}

std::optional<engine::BeamOptions> to_beams(const Ref& object) {
  using enum engine::BeamOptions::EarlyStopping;
  if (object.get() == Py_None) return std::nullopt;
  const Fields beams(object.get());
  const Ref stopping = beams.get("early_stopping");
  const auto unless_true = PyUnicode_Check(stopping.get()) ? kNever : kHeuristic;
  return engine::BeamOptions{.count = beams.count("count"),
                             .returned = beams.count("returned"),
                             .length_penalty = beams.real("length_penalty"),
                             .early_stopping = is_true(stopping) ? kOnceFull : unless_true,
                             .like_scorer = beams.flag("like_scorer"),
                             .sorts_draws = beams.flag("sorts_draws")};
}

}  // namespace

Type to_float_type(PyObject* dtype) {
  const std::string name = to_string(Ref::take(PyObject_Str(dtype)).get());
  const std::optional<Type> type = model::float_type_named(name.substr(name.find('.') + 1));
  if (!type) raise(PyExc_TypeError, name + " is not float32, float16 or bfloat16");
  return *type;
}

void* to_address(PyObject* tensor) {
  return tensor == Py_None ? nullptr : to_pointer(call(attribute(tensor, "data_ptr")).get());
}

engine::Model to_model(const ModuleState& state, PyObject* model) {
  const Fields fields(model);
  const runtime::OwnedHandle* handle = unwrap_handle(state.handle_type(), fields.get("handle").get());
  if (handle == nullptr) raise(PyExc_TypeError, "the model's handle must be from the op's language_model");
  return {.op = handle->library(),
          .handle = {handle, [](const runtime::OwnedHandle* /*borrowed*/) {}},
          .layers = fields.count("layers"),
          .key_heads = fields.count("key_heads"),
          .head_size = fields.count("head_size"),
          .width = fields.count("width"),
          .vocabulary = fields.count("vocabulary"),
          .embeddings = fields.count("embeddings"),
          .type = to_float_type(fields.get("dtype").get()),
          .window = fields.count("window")};
}

engine::GenerationPlan to_plan(PyObject* plan) {
  const Fields fields(plan);
  const Ref logits = fields.get("logits");
  return {.prompts = fields.list("prompts", to_prompt),
          .max_tokens = fields.count("max_tokens"),
          .stop_tokens = fields.tokens("stop_tokens"),
          .pad_token = fields.optional_count("pad_token"),
          .stages = fields.list("stages", to_rules),
          .penalizes_prompt_once = fields.flag("penalizes_prompt_once"),
          .beams = to_beams(fields.get("beams")),
          .negatives = fields.list("negatives", to_prompt),
          .guidance_scale = fields.real("guidance_scale"),
          .guidance_normalizes = fields.flag("guidance_normalizes"),
          .computes_finished = fields.flag("computes_finished"),
          .prefills_at_once = fields.flag("prefills_at_once"),
          .keeps_pages = fields.flag("keeps_pages"),
          .stable_sort = fields.flag("stable_sort"),
          .frequencies = fields.floats("frequencies"),
          .rope_pairs = fields.count("rope_pairs"),
          .amplitude = fields.real("amplitude"),
          .logits = to_address(logits.get()),
          .logits_type = to_float_type(attribute(logits.get(), "dtype").get()),
          .scores = fields.floats("scores"),
          .noise = fields.floats("noise")};
}

}  // namespace opsmith::bridge
