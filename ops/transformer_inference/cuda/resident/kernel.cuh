// The resident kernel: a block on every multiprocessor runs a program's layers from start to end.
#pragma once

#include "common/launch.cuh"
#include "cuda/resident/program.cuh"

namespace opsmith::inference::resident {

// False if the GPU, as this process has it, cannot run all the blocks at once.
bool launch(const Launcher& launcher, const Program& program);

}  // namespace opsmith::inference::resident
