// Chooses among the copies of a `simd_sources` function, one for each instruction set.
#pragma once

#include "opsmith/abi.h"

// OPSMITH_DECLARE_FOR_EACH_ISA(int f();) declares f in each instruction set's namespace, inside namespace opsmith.
// OPSMITH_FOR_ISA(context.isa(), f) is the copy to call.
#if defined(__x86_64__) || defined(_M_X64)
#define OPSMITH_DECLARE_FOR_EACH_ISA(...) \
  namespace baseline {                    \
  __VA_ARGS__                             \
  }                                       \
  namespace avx2 {                        \
  __VA_ARGS__                             \
  }                                       \
  namespace avx512 {                      \
  __VA_ARGS__                             \
  }
#define OPSMITH_FOR_ISA(isa, name) \
  ((isa) == OPSMITH_ISA_AVX512 ? avx512::name : (isa) == OPSMITH_ISA_AVX2 ? avx2::name : baseline::name)
#elif defined(__aarch64__) || defined(_M_ARM64)
#define OPSMITH_DECLARE_FOR_EACH_ISA(...) \
  namespace baseline {                    \
  __VA_ARGS__                             \
  }                                       \
  namespace neon {                        \
  __VA_ARGS__                             \
  }
#define OPSMITH_FOR_ISA(isa, name) ((isa) == OPSMITH_ISA_NEON ? neon::name : baseline::name)
#else
#define OPSMITH_DECLARE_FOR_EACH_ISA(...) \
  namespace baseline {                    \
  __VA_ARGS__                             \
  }
#define OPSMITH_FOR_ISA(isa, name) (baseline::name)
#endif
