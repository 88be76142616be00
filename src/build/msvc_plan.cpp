#include "build/msvc_plan.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/msvc_flags.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

// cmd.exe takes 8191 characters, and a wrapper of cl may go through it.
constexpr size_t kLongestCommand = 8000;

// What gcc does unasked. The warning is of an overflow in the C library's own INFINITY.
constexpr const char* kAlways[] = {"/EHsc",           "/MT",     "/utf-8", "/Zc:preprocessor",
                                   "/Zc:__cplusplus", "/bigobj", "/wd4756"};

// As Windows programs split their command line: backslashes are plain unless a quote follows.
std::string in_quotes(const std::string& argument) {
  std::string text = "\"";
  size_t backslashes = 0;
  for (const char letter : argument) {
    if (letter == '"') text.append(backslashes + 1, '\\');
    backslashes = letter == '\\' ? backslashes + 1 : 0;
    text += letter;
  }
  return text.append(backslashes, '\\') + '"';
}

// Moves the arguments of a long command into `file`. They stay on one line, since /link reaches only to its end, and
// the byte-order mark tells cl that they are UTF-8.
Command within_limit(const Command& command, const Compiler& cl, const std::string& file, Plan& plan) {
  Strings arguments(command.begin() + static_cast<std::ptrdiff_t>(cl.command.size()), command.end());
  for (std::string& argument : arguments) argument = in_quotes(argument);
  const std::string line = join(arguments, " ");
  if (join(cl.command, " ").size() + line.size() < kLongestCommand) return command;
  plan.files.push_back({path_from_utf8(file), "\xEF\xBB\xBF" + line + "\r\n"});
  Command shorter = cl.command;
  append(shorter, {"/nologo", "@" + file});
  return shorter;
}

bool is_plain_define(const std::string& define) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-+=";
  return define.find_first_not_of(kPlain) == std::string::npos;
}

// nvcc runs its stages through cmd.exe, and reads its arguments in the system's code page. So it compiles a stand-in
// that holds any awkward macro and includes the source, and the folders reach cl in INCLUDE.
Command nvcc_compile(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain, const std::string& stem,
                     Plan& plan) {
  // Without --use-local-env it would run vcvars again for each source, and might get another toolset.
  Command command = {to_utf8(toolchain.toolkit.nvcc), "-ccbin", toolchain.compiler.command[0], "--use-local-env",
                     "--diag-suppress=221,222"};  // INFINITY again
  for (const char* flag : kAlways) command.push_back(std::string("-Xcompiler=") + flag);
  append(command, flags_for_nvcc_with_cl(unit.flags, toolchain.compiler.number));
  append(command, gencode_arguments(toolchain, blueprint.feature_cap));

  std::string text;
  for (std::string define : unit.defines) {
    if (is_plain_define(define)) {
      command.push_back("-D" + define);
      continue;
    }
    const size_t equals = define.find('=');
    text += "#define " + (equals == std::string::npos ? define + " 1" : define.replace(equals, 1, " ")) + "\n";
  }
  const std::string stand_in = stem + (unit.source.ends_with(".cu") ? ".cu" : ".cpp");
  plan.files.push_back({path_from_utf8(stand_in), text + "#include \"" + unit.source + "\"\n"});
  append(command, {"-c", stand_in, "-o", stem + ".obj"});
  return command;
}

std::vector<fs::path> for_include_variable(const std::vector<fs::path>& folders) {
  for (const fs::path& folder : folders) {
    if (to_utf8(folder).find(';') == std::string::npos) continue;
    throw Error("nvcc cannot include from " + to_utf8(folder) + "\n  fix: move it to a path with no semicolon");
  }
  return folders;
}

Strings link_arguments(const Blueprint& blueprint, const Toolchain& toolchain, Dependencies& dependencies) {
  // An op finds a function's row by its address, so identical functions must not be folded into one.
  Strings arguments = {"/link", "/INCREMENTAL:NO", "/OPT:REF", "/OPT:NOICF", "/Brepro"};
  append(arguments, flags_for_link(blueprint.link_flags));
  for (const fs::path& file : blueprint.library_files) arguments.push_back(to_utf8(file));
  const Toolkit& toolkit = toolchain.toolkit;
  for (const std::string& name : blueprint.libraries) {
    const auto found = toolkit.libraries.find(name);
    const bool in_toolkit = found != toolkit.libraries.end();
    arguments.push_back(in_toolkit ? to_utf8(found->second) : library_for_link(name));
    if (in_toolkit) dependencies.toolkit.push_back(found->second);
  }
  if (blueprint.backend == Backend::kCuda) {
    append(arguments, {"/LIBPATH:" + to_utf8(toolkit.static_runtime.parent_path()), to_utf8(toolkit.static_runtime)});
  }
  return arguments;
}

}  // namespace

Command cl_compile(const Blueprint& blueprint, const Unit& unit, const Compiler& cl) {
  Command command = cl.command;
  command.emplace_back("/nologo");
  command.insert(command.end(), std::begin(kAlways), std::end(kAlways));
  append(command, flags_for_cl(unit.flags, cl.number));
  append(command, flags_for_cl(preprocessor_arguments(blueprint, unit), cl.number));
  append(command, {"/c", "/Tp" + to_utf8((blueprint.folder / path_from_utf8(unit.source)).make_preferred())});
  return command;
}

Plan make_msvc_plan(const Blueprint& blueprint, const Toolchain& toolchain, const fs::path& scratch) {
  const Compiler& cl = toolchain.compiler;
  const bool cuda = blueprint.backend == Backend::kCuda;
  Plan plan{.scratch = scratch, .library = scratch / "op.dll", .variables = cl.variables, .tools_chatter = true};
  if (cuda) plan.include_first = for_include_variable(blueprint.include_path);

  // cl finds the link.exe of its own toolset. The first on PATH may be Git's, which makes hard links.
  Command link = cl.command;
  append(link, {"/nologo", "/LD", "/MT", "/Fe" + to_utf8(plan.library)});
  for (const Unit& unit : blueprint.units) {
    const std::string stem = unit_stem(plan);
    Command command;
    if (cuda) {
      command = nvcc_compile(blueprint, unit, toolchain, stem, plan);
      if (blueprint.records_inputs) append(command, {"-MD", "-MF", stem + ".d"});
    } else {
      command = cl_compile(blueprint, unit, cl);
      command.push_back("/Fo" + stem + ".obj");
      if (blueprint.records_inputs) append(command, {"/sourceDependencies", stem + ".json"});
      command = within_limit(command, cl, stem + ".rsp", plan);
    }
    plan.compiles.push_back({label_of(unit), command});
    link.push_back(stem + ".obj");
  }
  append(link, link_arguments(blueprint, toolchain, plan.dependencies));
  plan.link = {"link", within_limit(link, cl, to_utf8(scratch / "link.rsp"), plan)};
  return plan;
}

}  // namespace opsmith
