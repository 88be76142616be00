// Reads a step's jobs as the layers that the persistent kernel fuses.
#pragma once

#include <span>
#include <vector>

#include "cuda/sm90/program.cuh"

namespace opsmith::inference::sm90 {

// Points into the job list.
struct LayerJobs {
  const Projection* phases[kPhases];
  const Attention* attention;
};

// Empty unless the kernel computes just what these jobs do: any job, data flow or setting that it does not know is
// refused.
std::vector<LayerJobs> layers_of(std::span<const Job> jobs);

}  // namespace opsmith::inference::sm90
