#include "probe/vcvars.hpp"

#include <set>

#include "base/decoder.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "os/process.hpp"
#include "probe/paths.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Variables = std::map<std::string, std::string>;

constexpr const char* kScriptVariable = "OPSMITH_VCVARS";
constexpr const char* kNoTelemetry = "VSCMD_SKIP_SENDTELEMETRY";
constexpr const char* kMark = "opsmith-environment";

// Left by a developer prompt, these would steer vcvarsall.bat to that prompt's instance and toolset.
constexpr const char* kPromptVariables[] = {"DEVENVDIR",        "VCINSTALLDIR",   "VCTOOLSINSTALLDIR",
                                            "VCTOOLSREDISTDIR", "VCTOOLSVERSION", "VISUALSTUDIOVERSION",
                                            "VSCMD_VER",        "VSINSTALLDIR"};

// Empty for any other word, since the answer goes on cmd's command line.
std::string processor_word(const std::string& folder_name) {
  for (const char* word : {"x64", "x86", "arm64"}) {
    if (upper_case(folder_name) == upper_case(word)) return word;
  }
  return {};
}

std::string command_interpreter(const Variables& inherited) {
  const fs::path systems = path_from_utf8(value_of(inherited, "SYSTEMROOT")) / "System32" / "cmd.exe";
  return systems.is_absolute() && is_file(systems) ? to_utf8(systems) : "cmd.exe";
}

std::string as_utf16(std::string_view ascii) {
  std::string bytes;
  for (const char letter : ascii) bytes += {letter, '\0'};
  return bytes;
}

// What the script prints is UTF-16 from cmd itself and single bytes from the programs that it starts, so only ASCII
// can be trusted there.
std::string complaint_in(std::string printed) {
  std::erase_if(printed, [](unsigned char byte) { return byte == 0 || byte > 127; });
  const size_t error = printed.find("[ERROR");
  if (error != std::string::npos) return ": " + first_line_of(printed.substr(error));
  const std::vector<std::string> lines = split(printed, "\r\n");
  return lines.empty() ? "" : ": " + lines.back();
}

// `listing` is what `set` printed. A value with a line break in it cannot be read back from there, and is left out.
Variables read_listing(const std::string& listing, const Variables& inherited) {
  std::set<std::string> broken_names;
  std::set<std::string> continuations;
  for (const auto& [name, value] : inherited) {
    if (value.find_first_of("\r\n") == std::string::npos) continue;
    broken_names.insert(name);
    for (const std::string& line : split(value, "\r\n")) continuations.insert(line);
  }
  Variables variables;
  for (const std::string& line : split(listing, "\n")) {
    const size_t equals = line.find('=');
    if (equals == 0 || equals == std::string::npos || continuations.contains(line)) continue;
    const std::string name = upper_case(line.substr(0, equals));
    if (!broken_names.contains(name)) variables[name] = line.substr(equals + 1);
  }
  return variables;
}

}  // namespace

std::optional<Toolset> toolset_of(const fs::path& cl) {
  const fs::path host_folder = cl.parent_path().parent_path();
  const std::string target = processor_word(file_name(cl.parent_path()));
  const std::string host = processor_word(file_name(host_folder).erase(0, std::string_view("Host").size()));
  const fs::path folder = host_folder.parent_path().parent_path();
  Toolset toolset{folder, folder.parent_path().parent_path().parent_path() / "Auxiliary" / "Build" / "vcvarsall.bat",
                  file_name(folder), host == target ? target : host + "_" + target};
  const bool is_number = toolset.version.find_first_not_of("0123456789.") == std::string::npos;
  if (host.empty() || target.empty() || !is_number || !is_file(toolset.vcvarsall)) return std::nullopt;
  return toolset;
}

Variables run_vcvars(const Toolset& toolset, const Variables& inherited, std::chrono::milliseconds patience) {
  // cmd expands a variable once, so a path that comes in one, quotes and all, stays text whatever it holds.
  Variables given = {{kScriptVariable, '"' + to_utf8(toolset.vcvarsall) + '"'}, {kNoTelemetry, "1"}};
  for (const char* name : kPromptVariables) {
    if (inherited.contains(name)) given[name] = "";
  }
  const std::string line = std::string("%") + kScriptVariable + "% " + toolset.processors +
                           " -vcvars_ver=" + toolset.version + " & echo " + kMark + " & set";
  // /d skips the user's AutoRun commands, and /u makes cmd print UTF-16.
  const Command command = {command_interpreter(inherited), "/d", "/u", "/v:off", "/c", line};
  const Answer answer = ask_all({command}, patience, {}, given)[0];
  if (answer.output.empty() && !answer.failure.empty()) throw Error("vcvarsall.bat " + answer.failure);

  const size_t mark = answer.output.find(as_utf16(kMark));
  Variables variables;
  if (mark != std::string::npos) variables = read_listing(decode_text(answer.output.substr(mark)), inherited);
  if (value_of(variables, "VCTOOLSVERSION") != toolset.version) {
    throw Error("vcvarsall.bat did not set up toolset " + toolset.version +
                complaint_in(answer.output.substr(0, mark)));
  }
  std::erase_if(variables, [&](const auto& variable) {
    const auto& [name, value] = variable;
    return name == kScriptVariable || name == kNoTelemetry || value == value_of(inherited, name);
  });
  return variables;
}

}  // namespace opsmith
