#include "build/plan.hpp"

#include <string_view>

#include "opsmith/abi.h"
#include "os/error.hpp"
#include "os/text.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

void append(Strings& list, const Strings& more) { list.insert(list.end(), more.begin(), more.end()); }

struct InstructionSet {
  const char* name;
  const char* macro;
  Strings flags;
};

// Narrowest first. The linker keeps the first copy of an inline function, and that one must run everywhere.
std::vector<InstructionSet> instruction_sets(const Platform& platform) {
  std::vector<InstructionSet> sets = {{"baseline", "OPSMITH_SIMD_BASELINE", {}}};
  if (platform.processor == "x86_64") {
    Strings flags = {"-mavx2", "-mfma", "-mf16c"};
    sets.push_back({"avx2", "OPSMITH_SIMD_AVX2", flags});
    append(flags, {"-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"});
    sets.push_back({"avx512", "OPSMITH_SIMD_AVX512", flags});
  } else if (platform.processor == "aarch64") {
    sets.push_back({"neon", "OPSMITH_SIMD_NEON", {}});
  }
  return sets;
}

Unit plain_unit(const std::string& source, const Recipe& recipe, Backend backend) {
  Unit unit{source, "", {"-std=c++20", "-O3"}, recipe.defines};
  if (backend == Backend::kCuda) {
    append(unit.flags, {"--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fno-math-errno,-fvisibility=hidden"});
    unit.defines.emplace_back("OPSMITH_BACKEND_CUDA");
  } else {
    append(unit.flags, {"-fPIC", "-fno-math-errno", "-fvisibility=hidden"});
  }
  append(unit.flags, sort_flags(recipe.flags, backend).compile);
  return unit;
}

// As gcc and clang read "@file": one argument a line, in quotes.
std::string response_file(const Strings& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    text += '"';
    for (const char letter : argument) {
      if (letter == '"' || letter == '\\') text += '\\';
      text += letter;
    }
    text += "\"\n";
  }
  return text;
}

// nvcc would run a "$(...)" in a path or macro. So it compiles a stand-in that includes the source, and the folders
// and macros reach the host preprocessor in a response file.
Command nvcc_compile(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain, const std::string& stem,
                     std::vector<GeneratedFile>& files) {
  const std::string stand_in = stem + (unit.source.ends_with(".cu") ? ".cu" : ".cpp");
  files.push_back({path_from_utf8(stand_in), "#include \"" + unit.source + "\"\n"});
  files.push_back({path_from_utf8(stem + ".rsp"), response_file(preprocessor_arguments(blueprint, unit))});

  Command command = {to_utf8(toolchain.toolkit.nvcc), "-ccbin", toolchain.compiler.command[0]};
  append(command, unit.flags);
  for (const Architecture& code : toolchain.architectures) {
    const Architecture source{code.capability, code.suffix, true};
    command.push_back("-gencode=arch=" + name_of(source) + ",code=" + name_of(code));
  }
  append(command, {"-Xcompiler=@" + stem + ".rsp", "-c", stand_in});
  return command;
}

}  // namespace

Blueprint make_blueprint(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform) {
  const auto found = op.backends.find(backend);
  if (found == op.backends.end()) {
    throw Error(op.name + " has no " + name_of(backend) + " back end in " + to_utf8(op.folder / kManifestName));
  }
  const Recipe& recipe = found->second;

  Blueprint blueprint{backend,     platform, op.folder,
                      {op.folder}, {},       {"-shared", "-pthread", "-Wl,-z,defs,--gc-sections"}};
  for (const std::string& folder : recipe.include_dirs) {
    blueprint.include_path.push_back(op.folder / path_from_utf8(folder));
  }
  blueprint.include_path.push_back(folders.include);
  blueprint.include_path.push_back(folders.ops);

  const Strings link_flags = sort_flags(recipe.flags, backend).link;
  append(blueprint.link_flags, link_flags);
  blueprint.libraries = recipe.libraries;
  for (const std::string& file : recipe.library_files)
    blueprint.library_files.push_back(op.folder / path_from_utf8(file));
  // What the op brings in may leave threads running, as OpenMP does, so it must stay in memory.
  if (!link_flags.empty() || !recipe.libraries.empty() || !recipe.library_files.empty()) {
    blueprint.link_flags.emplace_back("-Wl,-z,nodelete");
  }

  for (const std::string& source : recipe.sources) blueprint.units.push_back(plain_unit(source, recipe, backend));
  for (const InstructionSet& set : instruction_sets(platform)) {
    for (const std::string& source : recipe.simd_sources) {
      Unit& unit = blueprint.units.emplace_back(plain_unit(source, recipe, backend));
      unit.isa = set.name;
      append(unit.flags, set.flags);
      append(unit.defines, {"OPSMITH_ISA=" + unit.isa, set.macro});
    }
  }
  return blueprint;
}

Strings preprocessor_arguments(const Blueprint& blueprint, const Unit& unit) {
  Strings arguments;
  for (const fs::path& folder : blueprint.include_path) arguments.push_back("-I" + to_utf8(folder));
  for (const std::string& define : unit.defines) arguments.push_back("-D" + define);
  return arguments;
}

Command host_compile(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain) {
  Command command = toolchain.compiler.command;
  append(command, unit.flags);
  append(command, preprocessor_arguments(blueprint, unit));
  append(command, {"-c", to_utf8(blueprint.folder / path_from_utf8(unit.source))});
  return command;
}

Plan make_plan(const Blueprint& blueprint, const Toolchain& toolchain, const fs::path& scratch) {
  const bool cuda = blueprint.backend == Backend::kCuda;
  const fs::path exports = scratch / "exports.map";
  Plan plan{scratch, {}, {}, {"link", toolchain.compiler.command}, scratch / "op.so"};
  plan.files.push_back({exports, "{ global: " OPSMITH_TABLE_SYMBOL "; local: *; };\n"});

  Command& link = plan.link.command;
  for (const Unit& unit : blueprint.units) {
    const std::string stem = to_utf8(scratch / ("opsmith_unit_" + std::to_string(plan.compiles.size())));
    Command command =
        cuda ? nvcc_compile(blueprint, unit, toolchain, stem, plan.files) : host_compile(blueprint, unit, toolchain);
    append(command, {"-o", stem + ".o"});
    plan.compiles.push_back({unit.isa.empty() ? unit.source : unit.source + " for " + unit.isa, command});
    link.push_back(stem + ".o");
  }

  append(link, blueprint.link_flags);
  const Linkage linkage = link_libraries(blueprint.libraries, blueprint.library_files, toolchain.toolkit);
  append(link, linkage.arguments);
  plan.dependencies = linkage.dependencies;
  append(link, {"-Xlinker", "--version-script=" + to_utf8(exports), "-o", to_utf8(plan.library)});
  if (cuda) append(link, {to_utf8(toolchain.toolkit.static_runtime), "-ldl", "-lrt"});
  if (toolchain.compiler.has_static_runtime) append(link, {"-static-libstdc++", "-static-libgcc"});
  return plan;
}

bool is_plain_path(const fs::path& path) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+";
  return to_utf8(path).find_first_not_of(kPlain) == std::string::npos;
}

}  // namespace opsmith
