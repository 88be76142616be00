#include "base/error.hpp"
#include "base/text.hpp"
#include "cli/report.hpp"
#include "os/json_file.hpp"
#include "probe/machine_json.hpp"

namespace opsmith::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }
std::string or_empty(const Json& value) { return value.is_null() ? "" : value.get<std::string>(); }

Json json_of(const OpState& state) {
  return {{"name", state.name},
          {"backend", name_of(state.backend)},
          {"status", name_of(state.status)},
          {"reason", state.reason},
          {"fix", or_null(state.fix)},
          {"library", or_null(to_utf8(state.library))},
          {"architectures", names_of(state.architectures)},
          {"notes", state.notes}};
}

Json json_of(const TrialOutcome& trial) {
  return {{"compiler", trial.compiler},
          {"nvcc", or_null(trial.nvcc)},
          {"architectures", trial.architectures},
          {"problem", or_null(trial.problem)}};
}

Json json_of(const PairVerdict& pair) {
  return {
      {"nvcc", to_utf8(pair.toolkit.nvcc)}, {"compiler", pair.compiler.command}, {"problem", or_null(pair.problem)}};
}

template <class Item>
Json list_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

Survey survey_from(const Json& report) {
  const bool is_later = report.contains("format") && report["format"].is_number() && report["format"] > kFormat;
  if (!is_later && !report.contains("machine")) {
    throw Error("there is no \"machine\" in it\n  fix: save the facts with opsmith report --json");
  }
  if (report.value("format", Json()) != kFormat) {
    throw Error("\"format\" must be " + std::to_string(kFormat) + "; a later format needs a later opsmith");
  }
  std::vector<TrialOutcome> trials;
  for (const Json& trial : report.value("trials", Json::array())) {
    trials.push_back({trial.at("compiler").get<Command>(), or_empty(trial.at("nvcc")),
                      trial.at("architectures").get<std::vector<std::string>>(), or_empty(trial.at("problem"))});
  }
  return {machine_from_json(report["machine"]), trials};
}

}  // namespace

Json report_as_json(const Report& report) {
  Json json = {{"format", kFormat},
               {"opsmith", OPSMITH_VERSION},
               {"ops", list_of(report.ops)},
               {"machine", machine_to_json(report.machine)},
               {"trials", list_of(report.trials)}};
  if (report.verbose) json["pairs"] = list_of(report.pairs);
  return json;
}

Survey survey_from_file(const std::filesystem::path& file) {
  const Json report = read_json_file(file);
  try {
    return survey_from(report);
  } catch (const Json::exception& error) {
    throw Error(to_utf8(file) + ": \"trials\" is not as opsmith wrote it: " + error.what());
  } catch (const Error& error) {
    throw Error(to_utf8(file) + ": " + error.what());
  }
}

}  // namespace opsmith::cli
