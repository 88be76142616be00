// Whether a tensor can be written element by element.
#pragma once

#include "opsmith/abi.h"

namespace opsmith::runtime {

// True if two indices may name one address, as in an expanded tensor or sliding windows. Exact for whatever slicing,
// transposing and reshaping make; strides that interleave two axes count as overlapping even if they never collide.
bool elements_may_overlap(const OpsmithTensor& tensor);

}  // namespace opsmith::runtime
