// Carries out a plan.
#pragma once

#include <string>

#include "build/observer.hpp"
#include "build/plan.hpp"

namespace opsmith {

// MAX_JOBS, or else the number of cores. Throws Error if the variable is not a count.
int job_limit();

// Runs up to `jobs` compilers at once, then links. `title` names the build in progress lines and errors. The first
// failure stops the rest and throws Error with the compiler's output.
void run_plan(const Plan& plan, const std::string& title, int jobs, const Observer& observer);

}  // namespace opsmith
