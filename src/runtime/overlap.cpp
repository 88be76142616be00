#include "runtime/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

namespace opsmith::runtime {

bool elements_may_overlap(const OpsmithTensor& tensor) {
  const int64_t* shape_end = tensor.shape + tensor.ndim;
  if (std::find(tensor.shape, shape_end, 0) != shape_end) return false;
  // Each axis must step over all that the axes of no greater stride reach together.
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int32_t inner = 0; inner < tensor.ndim; ++inner) {
      const int64_t inner_stride = std::abs(tensor.strides[inner]);
      if (inner != axis && inner_stride <= stride) reach += (tensor.shape[inner] - 1) * inner_stride;
    }
    if (stride <= reach) return true;
  }
  return false;
}

}  // namespace opsmith::runtime
