// The remembered outcome of a trial compile. It holds for as long as no file that the trial used has changed.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

namespace opsmith {

class TrialRecord {
 public:
  // `question` is all that decides the outcome, files aside. With no cache, nothing is remembered.
  TrialRecord(const std::filesystem::path& cache, const std::string& question);

  // The outcome, in which an empty string is a pass.
  std::optional<std::string> read() const;

  // A cache that cannot be written to costs only another trial, so this throws nothing.
  void write(const std::string& outcome, const std::set<std::string>& files) const;

 private:
  std::filesystem::path file_;
};

void forget_trials(const std::filesystem::path& cache);

}  // namespace opsmith
