// An op library of an interface version that does not exist yet.
#include "opsmith/abi.h"

extern "C" OPSMITH_EXPORT const OpsmithTable* opsmith_table() {
  static constexpr OpsmithTable kTable = {OPSMITH_ABI_VERSION + 1, 0, nullptr, nullptr};
  return &kTable;
}
