#include "bridge/families.hpp"

#include <nlohmann/json.hpp>

#include "model/family.hpp"

namespace opsmith::bridge {
namespace {

const char* name_of_windows(model::Windows windows) {
  if (windows == model::Windows::kNone) return "none";
  return windows == model::Windows::kAll ? "all" : "by_layer";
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
  }
  return Ref::take(PyUnicode_FromString(rows.dump().c_str()));
}

}  // namespace opsmith::bridge
