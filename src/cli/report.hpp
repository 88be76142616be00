// What `opsmith report` found, and its three forms. docs/report.md describes them.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "build/survey.hpp"

namespace opsmith::cli {

struct Report {
  Machine machine{};
  std::vector<TrialOutcome> trials{};
  std::vector<OpState> ops{};
  bool verbose = false;
  std::vector<PairVerdict> pairs{};  // only if verbose
};

std::string report_as_text(const Report& report);
nlohmann::ordered_json report_as_json(const Report& report);
std::string report_as_markdown(const Report& report);

// Reads back the facts in a report's JSON. Throws Error, naming the file, if they are not there.
Survey survey_from_file(const std::filesystem::path& file);

}  // namespace opsmith::cli
