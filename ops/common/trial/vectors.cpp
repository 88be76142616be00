// An old assembler lacks the wider instruction sets.
#include "common/simd.hpp"

namespace opsmith::OPSMITH_ISA {

extern void narrow(const float* from, Float16* to) { store(to, load(from)); }

}  // namespace opsmith::OPSMITH_ISA
