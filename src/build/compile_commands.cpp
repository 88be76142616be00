#include "build/compile_commands.hpp"

#include <algorithm>
#include <optional>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/installed.hpp"
#include "os/files.hpp"
#include "os/json_file.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Json = nlohmann::ordered_json;

// clang refuses a key that it does not know, so "output" is what marks a command as ours, and as a back end's.
std::string output_prefix(Backend backend) { return std::string("opsmith-") + name_of(backend) + "/"; }

bool is_for(const Json& command, Backend backend) {
  return command.is_object() && command.value("output", "").starts_with(output_prefix(backend));
}

// Editors parse with clang, which takes few of nvcc's options. So this is clang's command for the same code.
Command clang_cuda_command(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain) {
  const fs::path toolkit = fs::weakly_canonical(toolchain.toolkit.nvcc).parent_path().parent_path();
  Command command = {"clang++", "-std=c++20"};
  if (unit.source.ends_with(".cu")) {
    command.insert(command.end(), {"-xcuda", "--cuda-host-only", "--cuda-path=" + to_utf8(toolkit), "-nocudalib",
                                   "--no-cuda-version-check", "-Wno-unknown-cuda-version"});
  }
  for (const std::string& argument : preprocessor_arguments(blueprint, unit)) command.push_back(argument);
  for (size_t at = 0; at < unit.flags.size(); ++at) {
    const std::string& flag = unit.flags[at];
    if (!flag.starts_with("-D") && !flag.starts_with("-U") && !flag.starts_with("-I")) continue;
    command.push_back(flag.size() == 2 && at + 1 < unit.flags.size() ? flag + unit.flags[++at] : flag);
  }
  // conda keeps the headers beside the libraries, in a folder for each target. CUB moved to cccl/ in CUDA 13.
  for (const fs::path& root : {toolchain.toolkit.static_runtime.parent_path().parent_path(), toolkit}) {
    if (!is_file(root / "include" / "cuda_runtime.h")) continue;
    // Debian's toolkit is in /usr, and naming that folder again would hide the C++ library's own <cmath> from it.
    if (root != "/usr") command.push_back("-isystem" + to_utf8(root / "include"));
    command.push_back("-isystem" + to_utf8(root / "include" / "cccl"));
    break;
  }
  command.insert(command.end(), {"-c", to_utf8(blueprint.folder / path_from_utf8(unit.source))});
  return command;
}

Json commands_for(const Blueprint& blueprint, const Toolchain& toolchain) {
  Json commands = Json::array();
  for (const Unit& unit : blueprint.units) {
    const bool cuda = blueprint.backend == Backend::kCuda;
    commands.push_back({{"directory", to_utf8(blueprint.folder)},
                        {"file", to_utf8(blueprint.folder / path_from_utf8(unit.source))},
                        {"arguments", (cuda ? clang_cuda_command : host_compile)(blueprint, unit, toolchain)},
                        {"output", output_prefix(blueprint.backend) + std::to_string(commands.size()) + ".o"}});
  }
  return commands;
}

// Nothing if the file is the user's own.
std::optional<Json> commands_to_keep(const fs::path& file, Backend replaced) {
  Json kept = Json::array();
  const fs::file_status status = fs::symlink_status(file);
  if (!fs::exists(status)) return kept;
  if (!fs::is_regular_file(status)) return std::nullopt;
  const Json commands = read_json_file(file);
  if (!commands.is_array() || commands.empty()) return std::nullopt;
  for (const Json& command : commands) {
    if (!is_for(command, Backend::kCpu) && !is_for(command, Backend::kCuda)) return std::nullopt;
    const bool moved = command.value("directory", "") != to_utf8(file.parent_path());
    if (!moved && !is_for(command, replaced)) kept.push_back(command);
  }
  return kept;
}

}  // namespace

void write_compile_commands(const Folders& folders, const Blueprint& blueprint, const Toolchain& toolchain) try {
  std::error_code ignored;
  if (fs::equivalent(blueprint.folder.parent_path(), folders.ops, ignored)) return;
  // pip would leave the file behind when it removes the op.
  if (is_file(blueprint.folder.parent_path() / kInstalledRecord)) return;
  // The administrator could write there all the same.
  constexpr fs::perms kWrite = fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  if ((fs::status(blueprint.folder).permissions() & kWrite) == fs::perms::none) return;

  const fs::path file = blueprint.folder / "compile_commands.json";
  std::optional<Json> commands = commands_to_keep(file, blueprint.backend);
  if (!commands) return;
  // Editors take the first command for a source that both back ends share.
  const Json fresh = commands_for(blueprint, toolchain);
  commands->insert(blueprint.backend == Backend::kCpu ? commands->begin() : commands->end(), fresh.begin(),
                   fresh.end());
  replace_file(file, commands->dump(2) + "\n");
} catch (const std::exception&) {
  return;  // an aid to editing must not stop a build
}

}  // namespace opsmith
