#pragma once

#include "common/isa_dispatch.hpp"
#include "deepspeed/jobs.hpp"

namespace opsmith {

// Each takes the groups from `begin` up to `end`, except that decoding takes bytes of codes.
OPSMITH_DECLARE_FOR_EACH_ISA(void deepspeed_encode_groups(const deepspeed::EncodeJob& job, int64_t begin, int64_t end);
                             void deepspeed_decode_bytes(const deepspeed::DecodeJob& job, int64_t begin, int64_t end);
                             void deepspeed_round_groups(const deepspeed::RoundJob& job, int64_t begin, int64_t end);)

}  // namespace opsmith
