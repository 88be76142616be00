// Carries out a plan.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "base/error.hpp"
#include "build/observer.hpp"
#include "build/plan.hpp"

namespace opsmith {

// A compiler or the linker refused its input. One that was killed, or ran out of disk or memory, is a plain Error,
// since the same input may pass next time.
class CompileError : public Error {
 public:
  CompileError(const std::string& message, const std::string& output) : Error(message), output_(output) {}

  // All that the step printed.
  std::string output() const { return output_.what(); }

 private:
  std::runtime_error output_;  // unlike a string, it is copied without throwing
};

// One compiler a core, as far as the free memory goes, and at least one.
int jobs_that_fit(int cores, std::optional<uint64_t> free_bytes);

// MAX_JOBS, or else the jobs that fit here. Throws Error if the variable is not a count.
int job_limit();

// Runs up to `jobs` compilers at once, then links. `title` names the build in progress lines and errors. The first
// failure stops the rest and throws CompileError or Error, with the compiler's output.
FilesRead run_plan(const Plan& plan, const std::string& title, int jobs, const Observer& observer);

}  // namespace opsmith
