// The persistent kernel: a block on every multiprocessor runs a program's layers from start to end.
#pragma once

#include "common/launch.cuh"
#include "cuda/sm90/program.cuh"

namespace opsmith::inference::sm90 {

// Gives the ring what the rest leaves of a block's shared memory. False if that is too little.
bool lay_out_ring(Program& program, int64_t shared_bytes);

// False if the GPU, as this process has it, cannot run all the blocks at once.
bool launch(const Launcher& launcher, const Program& program);

}  // namespace opsmith::inference::sm90
