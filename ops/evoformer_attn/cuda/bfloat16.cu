#include "cuda/passes.cuh"

template struct opsmith::evoformer::Passes<opsmith::Bfloat16>;
