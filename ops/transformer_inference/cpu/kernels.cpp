// One source for all the kernels, since each source is compiled once for every instruction set.
#include "cpu/kernels.hpp"

#include "cpu/decode_attention.hpp"
#include "cpu/flash_attention.hpp"
#include "cpu/gemm.hpp"
#include "cpu/gemv.hpp"
#include "cpu/integer_kernels.hpp"
#include "cpu/kv_append.hpp"
#include "cpu/rows.hpp"
#include "cpu/split_k.hpp"

namespace opsmith::OPSMITH_ISA {

const inference::CpuKernels& inference_kernels() {
  static constexpr inference::CpuKernels kKernels{
      gemv,   multiply_split,   reduce_splits,   gemm_kernels, integer_kernels,
      append, decode_attention, flash_attention, normalize,    convert};
  return kKernels;
}

}  // namespace opsmith::OPSMITH_ISA
