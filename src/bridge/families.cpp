#include "bridge/families.hpp"

#include <nlohmann/json.hpp>

#include "model/family.hpp"

namespace opsmith::bridge {
namespace {

const char* name_of_windows(model::Windows windows) {
  if (windows == model::Windows::kNone) return "none";
  return windows == model::Windows::kAll ? "all" : "by_layer";
}

nlohmann::ordered_json json_of(const model::Switch& choice) {
  return {{"key", choice.key}, {"otherwise", choice.otherwise}};
}

nlohmann::ordered_json json_of(const model::Factor& factor) {
  if (factor.key.empty()) return nullptr;
  return {{"key", factor.key}, {"power", factor.power}};
}

nlohmann::ordered_json json_of(const model::Experts& experts) {
  return {{"old_mlp", experts.old_mlp},
          {"router", experts.router},
          {"list", experts.list},
          {"up", experts.up},
          {"down", experts.down},
          {"stacked_up", experts.stacked_up},
          {"stacked_down", experts.stacked_down},
          {"shared", experts.shared},
          {"shared_gate", experts.shared_gate},
          {"normalizes", json_of(experts.normalizes)}};
}

nlohmann::ordered_json json_of(const model::Multimodal& whole) {
  return {{"model_type", whole.model_type}, {"generator", whole.generator}, {"text_model", whole.text_model}};
}

}  // namespace

Ref families_as_json(PyObject* /*module*/, PyObject* /*arguments*/) {
  nlohmann::ordered_json rows;
  for (const model::Family& family : model::families()) {
    nlohmann::ordered_json& row = rows.emplace_back();
    row["model_type"] = family.model_type;
    row["class_prefix"] = family.class_prefix;
    row["generator"] = family.generator;
    row["base"] = family.base;
    row["token_table"] = family.token_table;
    row["position_table"] = family.position_table;
    row["blocks"] = family.blocks;
    row["final_norm"] = family.final_norm;
    row["attention"] = family.attention;
    row["mlp"] = family.mlp;
    row["attention_norm"] = family.attention_norm;
    row["mlp_norm"] = family.mlp_norm;
    row["qkv"] = family.qkv;
    row["output"] = family.output;
    row["head_norms"] = family.head_norms;
    row["up"] = family.up;
    row["down"] = family.down;
    row["norm"] = family.norm == model::NormKind::kLayer ? "layer" : "rms";
    row["transposed"] = family.transposed;
    row["windows"] = name_of_windows(family.windows);
    row["stack"] = family.stack;
    row["package"] = family.package;
    row["multimodal"] = family.multimodal ? json_of(*family.multimodal) : nullptr;
    row["post_norms"] = family.post_norms;
    row["fuses_gate"] = family.fuses_gate;
    row["experts"] = family.experts ? json_of(*family.experts) : nullptr;
    row["norm_offset"] = family.norm_offset;
    row["attention_scale"] = json_of(family.attention_scale);
    row["table_scale"] = json_of(family.table_scale);
    row["embedding_scale"] = json_of(family.embedding_scale);
    row["residual_scale"] = json_of(family.residual_scale);
    row["logit_scale"] = json_of(family.logit_scale);
    row["logit_cap"] = json_of(family.logit_cap);
    row["partial_rope"] = family.partial_rope;
    row["local_rope"] = family.local_rope;
    row["restarts_rope"] = family.restarts_rope;
  }
  return Ref::take(PyUnicode_FromString(rows.dump().c_str()));
}

}  // namespace opsmith::bridge
