#include "code_sum.hpp"

namespace opsmith::inference {

// A few rows, which would not repay the start of a thread.
void run(const Context& /*context*/, const CodeSum& job) {
  for (int64_t sequence = 0; sequence < job.sequences; ++sequence) {
    for (int64_t column = 0; column < job.width; ++column) job.fill(sequence, column);
  }
}

}  // namespace opsmith::inference
