// What each back end provides. Its arguments have been checked.
#pragma once

#include "common/quant/jobs.hpp"
#include "opsmith/op.hpp"
#include "scheme.hpp"

namespace opsmith::quant {

void run_encoding(const Context& context, const IntegerScheme& scheme, const Encoding& job);
void run_decoding(const Context& context, const IntegerScheme& scheme, const Decoding& job);

}  // namespace opsmith::quant
