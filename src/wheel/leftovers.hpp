#pragma once

#include <filesystem>
#include <set>

namespace opsmith {

// A build leaves libraries among a project's sources, and setuptools packs all that its staging folders hold, so the
// next try's wheel would get them too. This removes those that appear while it lives. Files that were there before
// stay, and so do object files, which spare the next try its compiling.
class Leftovers {
 public:
  explicit Leftovers(std::filesystem::path project);
  Leftovers(const Leftovers&) = delete;
  Leftovers& operator=(const Leftovers&) = delete;
  ~Leftovers();

 private:
  std::filesystem::path project_;
  std::set<std::filesystem::path> before_;
};

}  // namespace opsmith
