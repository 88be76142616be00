#include "build/trial_record.hpp"

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/sha256.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/tree.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kTrialLayout = "trials-v1";
constexpr size_t kTrialNameDigits = 24;

std::string stamp_of(const std::set<std::string>& files) {
  std::string stamps;
  for (const std::string& name : files) {
    std::error_code ignored;
    const fs::path file = path_from_utf8(name);
    stamps += std::to_string(fs::file_size(file, ignored)) + " " +
              std::to_string(fs::last_write_time(file, ignored).time_since_epoch().count()) + "\n";
  }
  return sha256(stamps);
}

}  // namespace

TrialRecord::TrialRecord(const fs::path& cache, const std::string& question) {
  if (!cache.empty()) file_ = cache / kTrialLayout / (sha256(question).substr(0, kTrialNameDigits) + ".json");
}

std::optional<std::string> TrialRecord::read() const try {
  if (!is_file(file_)) return std::nullopt;
  const Json record = Json::parse(read_file(file_));
  if (record.at("stamp") != stamp_of(record.at("files").get<std::set<std::string>>())) return std::nullopt;
  return record.at("outcome").get<std::string>();
} catch (const std::exception&) {
  return std::nullopt;
}

void TrialRecord::write(const std::string& outcome, const std::set<std::string>& files) const try {
  if (file_.empty()) return;
  const Json record = {{"outcome", outcome}, {"stamp", stamp_of(files)}, {"files", files}};
  make_folders(file_.parent_path());
  replace_file(file_, record.dump(-1, ' ', false, Json::error_handler_t::replace));
} catch (const std::runtime_error&) {
  return;
}

void forget_trials(const fs::path& cache) {
  if (cache.empty()) return;
  if (const std::error_code fault = remove_tree(cache / kTrialLayout)) {
    throw Error("cannot remove " + to_utf8(cache / kTrialLayout) + ": " + fault.message());
  }
}

}  // namespace opsmith
