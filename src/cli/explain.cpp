#include "cli/explain.hpp"

#include "cli/output.hpp"
#include "os/text.hpp"

namespace opsmith::cli {

void explain_failure(const std::filesystem::path& log) { print_progress("the cause is in " + to_utf8(log)); }

}  // namespace opsmith::cli
