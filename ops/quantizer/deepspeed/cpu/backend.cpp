// Shares a job out among the threads.
#include "deepspeed/cpu/kernels.hpp"

namespace opsmith::deepspeed {
namespace {

// Less work than this does not repay waking a thread.
constexpr int64_t kFewestValues = 1 << 15;

template <class Job>
void share_out(const Context& context, void (*kernel)(const Job&, int64_t, int64_t), const Job& job, int64_t items,
               int64_t values_per_item) {
  context.parallel_for(items, values_per_item > 0 ? ceil_div(kFewestValues, values_per_item) : kFewestValues,
                       [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

}  // namespace

void run(const Context& context, const EncodeJob& job) {
  share_out(context, OPSMITH_FOR_ISA(context.isa(), deepspeed_encode_groups), job, job.groups.count,
            job.groups.length * (job.parts.count > 0 ? job.parts.count : 1));
}

void run(const Context& context, const DecodeJob& job) {
  share_out(context, OPSMITH_FOR_ISA(context.isa(), deepspeed_decode_bytes), job,
            job.coding.bytes_for(job.groups.values()), 8 / job.coding.bits);
}

void run(const Context& context, const RoundJob& job) {
  share_out(context, OPSMITH_FOR_ISA(context.isa(), deepspeed_round_groups), job, job.groups.count, job.groups.length);
}

}  // namespace opsmith::deepspeed
