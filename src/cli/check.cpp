#include "cli/check.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "check/run.hpp"
#include "check/verdict.hpp"
#include "cli/output.hpp"
#include "os/library.hpp"

namespace opsmith::cli {
namespace {

// A driver may have to start a GPU and compile PTX first.
constexpr std::chrono::seconds kTimeout{60};

}  // namespace

std::string check_in_child(const std::filesystem::path& op_folder, Backend backend,
                           const std::filesystem::path& library) {
  return check::verdict_of(
      {to_utf8(own_binary()), kCheckCommand, to_utf8(op_folder), name_of(backend), to_utf8(library)}, kTimeout);
}

void run_check_command(const std::vector<std::string>& words) {
  const std::optional<Backend> backend = words.size() == 3 ? parse_backend(words[1]) : std::nullopt;
  if (!backend) throw Error(std::string(kCheckCommand) + " is for opsmith's own use\n  fix: opsmith report --check");
  check::run_check(path_from_utf8(words[0]), *backend, path_from_utf8(words[2]));
  print_result(check::kPassed);
}

}  // namespace opsmith::cli
