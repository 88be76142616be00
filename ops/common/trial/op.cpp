// What the builder compiles to learn whether a toolchain works. It is linked, but never run.
#include "language.hpp"

namespace opsmith {
namespace {

int64_t run(const Context& /*context*/, const Tensor& x) { return use_the_library(x); }

}  // namespace
}  // namespace opsmith

OPSMITH_OP(opsmith::function<opsmith::run>("run", "(Tensor x) -> int"))
