// Trial compiles: the test of a toolchain that no table of versions can stand in for.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "build/folders.hpp"
#include "build/observer.hpp"
#include "build/plan.hpp"
#include "resolve/toolchain.hpp"

namespace opsmith {

class Trials {
 public:
  Trials(Folders folders, Observer observer) : folders_(std::move(folders)), observer_(std::move(observer)) {}

  // Builds ops/common/trial. It gives nothing if that works, else the first error. Throws Error if it is cancelled or
  // has nowhere to work.
  std::string run(const Toolchain& toolchain, const Needs& needs);

  // The same with an op's libraries linked in. It is never remembered, since they come and go with no header changing.
  std::string link(const Toolchain& toolchain, const Needs& needs, const Blueprint& op);

 private:
  struct Attempt {
    std::string outcome;
    std::set<std::string> lasts_with{};  // the files that it rests on; empty if it may not last
  };

  Attempt attempt(const Blueprint& blueprint, const Toolchain& toolchain);

  Folders folders_;
  Observer observer_;
  std::set<std::filesystem::path> hung_toolkits_;  // so that each costs one time-out, not one for each compiler
};

// The line of a compiler's output that says most about why it failed.
std::string first_error(const std::string& output);

}  // namespace opsmith
