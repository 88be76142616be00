// One source for all the kernels, since each source is compiled once for every instruction set.
#include "cpu/kernels.hpp"

#include "cpu/attention.hpp"
#include "cpu/column_products.hpp"
#include "cpu/products.hpp"
#include "cpu/rows.hpp"

namespace opsmith::OPSMITH_ISA {

const inference::CpuKernels& inference_kernels() {
  static constexpr inference::CpuKernels kKernels{multiply, multiply_split, reduce_splits, append,
                                                  attend,   normalize,      convert};
  return kKernels;
}

}  // namespace opsmith::OPSMITH_ISA
