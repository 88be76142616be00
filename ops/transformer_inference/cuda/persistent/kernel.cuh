// The persistent kernel: a block on every multiprocessor runs a program's layers from start to end.
#pragma once

#include "common/launch.cuh"
#include "cuda/persistent/program.cuh"

namespace opsmith::inference::persistent {

// How many stages fit beside the rest of a block's shared memory, or 0 if too few do.
int stages_within(const Program& program, int64_t shared_bytes);

// False if the GPU, as this process has it, cannot run all the blocks at once.
bool launch(const Launcher& launcher, const Program& program);

}  // namespace opsmith::inference::persistent
