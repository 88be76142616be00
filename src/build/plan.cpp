#include "build/plan.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "build/msvc_plan.hpp"
#include "opsmith/abi.h"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Strings = std::vector<std::string>;

bool is_windows(const Platform& platform) { return platform.system == "windows"; }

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

Unit plain_unit(const std::string& source, const Recipe& recipe, Backend backend, const Platform& platform) {
  Unit unit{source, "", {"-std=c++20", "-O3"}, recipe.defines};
  Strings for_host = {"-fPIC", "-fno-math-errno", "-fvisibility=hidden"};
  if (is_windows(platform)) {
    for_host = {"-fno-math-errno"};
    // So that std::min and M_PI mean what they do on Linux.
    append(unit.defines, {"NOMINMAX", "_USE_MATH_DEFINES"});
  }
  if (backend == Backend::kCuda) {
    append(unit.flags, {"--expt-relaxed-constexpr", "-Xcompiler=" + join(for_host, ",")});
    unit.defines.emplace_back("OPSMITH_BACKEND_CUDA");
  } else {
    append(unit.flags, for_host);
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
  append(command, gencode_arguments(toolchain, blueprint.feature_cap));
  append(command, {"-Xcompiler=@" + stem + ".rsp", "-c", stand_in});
  return command;
}

void add_linking_for_linux(Blueprint& blueprint) {
  // What the op brings in may leave threads running, as OpenMP does, so it must stay in memory.
  Strings& flags = blueprint.link_flags;
  if (!flags.empty() || !blueprint.libraries.empty() || !blueprint.library_files.empty()) {
    flags.emplace_back("-Wl,-z,nodelete");
  }
  flags.insert(flags.begin(), {"-shared", "-pthread", "-Wl,-z,defs,--gc-sections"});
}

void keep_self_contained(Blueprint& blueprint, const std::string& op) {
  std::erase_if(blueprint.libraries, is_part_of_windows_runtime);
  for (const fs::path& file : blueprint.library_files) {
    if (!is_shared_library(to_utf8(file.filename())) && file.extension() != ".dll") continue;
    throw Error(op + " links the shared library " + to_utf8(file) + ", but an op for Windows is one DLL" +
                "\n  fix: name a static library in its \"libraries\"");
  }
}

void link_for_linux(const Blueprint& blueprint, const Toolchain& toolchain, Plan& plan) {
  const fs::path exports = plan.scratch / "exports.map";
  plan.files.push_back({exports, "{ global: " OPSMITH_TABLE_SYMBOL "; local: *; };\n"});
  Command& link = plan.link.command;
  const Linkage linkage = link_libraries(blueprint.libraries, blueprint.library_files, toolchain.toolkit);
  append(link, linkage.arguments);
  plan.dependencies = linkage.dependencies;
  append(link, {"-Xlinker", "--version-script=" + to_utf8(exports), "-o", to_utf8(plan.library)});
  if (blueprint.backend == Backend::kCuda) append(link, {to_utf8(toolchain.toolkit.static_runtime), "-ldl", "-lrt"});
  if (toolchain.compiler.has_static_runtime) {
    // libstdc++ allocates a pool for exceptions when it is loaded, which only __gnu_cxx::__freeres frees.
    append(link, {"-Wl,-fini=_ZN9__gnu_cxx9__freeresEv", "-static-libstdc++", "-static-libgcc"});
  }
}

// Nothing in the DLL depends on the time or on the scratch folder's name.
void link_with_mingw(const Blueprint& blueprint, Plan& plan) {
  Command& link = plan.link.command;
  append(link, {"-shared", "-static",
                "-Wl,--exclude-all-symbols,--gc-sections,--no-insert-timestamp,--disable-auto-image-base"});
  const auto has_debug_flag = [](const Unit& unit) {
    return std::any_of(unit.flags.begin(), unit.flags.end(),
                       [](const std::string& flag) { return flag.starts_with("-g"); });
  };
  // The static runtimes' own debugging data would be most of the file.
  if (std::none_of(blueprint.units.begin(), blueprint.units.end(), has_debug_flag)) link.emplace_back("-s");
  link.emplace_back("-Wl,--start-group");
  for (const fs::path& file : blueprint.library_files) link.push_back(to_utf8(file));
  for (const std::string& name : blueprint.libraries) link.push_back("-l" + name);
  append(link, {"-Wl,--end-group", "-o", to_utf8(plan.library)});
}

Plan make_gnu_plan(const Blueprint& blueprint, const Toolchain& toolchain, const fs::path& scratch) {
  const bool cuda = blueprint.backend == Backend::kCuda;
  const bool windows = is_windows(blueprint.platform);
  Plan plan{.scratch = scratch,
            .link = {"link", toolchain.compiler.command},
            .library = scratch / (windows ? "op.dll" : "op.so"),
            .variables = toolchain.compiler.variables};
  for (const Unit& unit : blueprint.units) {
    const std::string stem = unit_stem(plan);
    Command command =
        cuda ? nvcc_compile(blueprint, unit, toolchain, stem, plan.files) : host_compile(blueprint, unit, toolchain);
    if (blueprint.records_inputs) append(command, {"-MD", "-MF", stem + ".d"});
    append(command, {"-o", stem + ".o"});
    plan.compiles.push_back({label_of(unit), command});
    plan.link.command.push_back(stem + ".o");
  }
  append(plan.link.command, blueprint.link_flags);
  // Twice, for the members of a thin archive. --dependency-file would need binutils 2.35.
  plan.link_is_traced = blueprint.records_inputs;
  if (plan.link_is_traced) plan.link.command.emplace_back("-Wl,--trace,--trace");
  if (windows) {
    link_with_mingw(blueprint, plan);
  } else {
    link_for_linux(blueprint, toolchain, plan);
  }
  return plan;
}

}  // namespace

Blueprint make_blueprint(const Folders& folders, const Manifest& op, Backend backend, const Platform& platform) {
  const auto found = op.backends.find(backend);
  if (found == op.backends.end()) {
    throw Error(op.name + " has no " + name_of(backend) + " back end in " + to_utf8(op.folder / kManifestName));
  }
  const Recipe& recipe = found->second;

  Blueprint blueprint{backend, platform, op.folder, {op.folder}, {}, sort_flags(recipe.flags, backend).link};
  for (const std::string& folder : recipe.include_dirs) {
    blueprint.include_path.push_back(op.folder / path_from_utf8(folder));
  }
  blueprint.include_path.push_back(folders.include);
  blueprint.include_path.push_back(folders.ops);
  const fs::path bundled = fs::weakly_canonical(folders.ops);
  blueprint.records_inputs =
      std::mismatch(bundled.begin(), bundled.end(), op.folder.begin(), op.folder.end()).first != bundled.end();
  blueprint.has_own_flags = !recipe.flags.empty();

  blueprint.libraries = recipe.libraries;
  for (const std::string& file : recipe.library_files)
    blueprint.library_files.push_back(op.folder / path_from_utf8(file));
  if (is_windows(platform)) {
    keep_self_contained(blueprint, op.name);
  } else {
    add_linking_for_linux(blueprint);
  }

  for (const std::string& source : recipe.sources)
    blueprint.units.push_back(plain_unit(source, recipe, backend, platform));
  for (const InstructionSet& set : instruction_sets(platform)) {
    for (const std::string& source : recipe.simd_sources) {
      Unit& unit = blueprint.units.emplace_back(plain_unit(source, recipe, backend, platform));
      unit.isa = set.name;
      append(unit.flags, set.flags);
      append(unit.defines, {"OPSMITH_ISA=" + unit.isa, set.macro});
    }
  }
  return blueprint;
}

Blueprint with_feature_cap(Blueprint blueprint, int capability) {
  if (capability == 0) return blueprint;
  blueprint.feature_cap = capability;
  // The macro gives the library a content key of its own.
  for (Unit& unit : blueprint.units) unit.defines.push_back("OPSMITH_FEATURE_CAP=" + std::to_string(capability));
  return blueprint;
}

Strings preprocessor_arguments(const Blueprint& blueprint, const Unit& unit) {
  Strings arguments;
  for (const fs::path& folder : blueprint.include_path) arguments.push_back("-I" + to_utf8(folder));
  for (const std::string& define : unit.defines) arguments.push_back("-D" + define);
  return arguments;
}

Command host_compile(const Blueprint& blueprint, const Unit& unit, const Toolchain& toolchain) {
  if (toolchain.compiler.family == "msvc") return cl_compile(blueprint, unit, toolchain.compiler);
  Command command = toolchain.compiler.command;
  append(command, unit.flags);
  // On Windows gcc spills AVX registers to stack slots that it has not aligned (its bug 54412).
  if (is_windows(blueprint.platform) && toolchain.compiler.family == "gcc") {
    command.emplace_back("-Wa,-muse-unaligned-vector-move");
  }
  append(command, preprocessor_arguments(blueprint, unit));
  append(command, {"-c", to_utf8(blueprint.folder / path_from_utf8(unit.source))});
  return command;
}

Plan make_plan(const Blueprint& blueprint, const Toolchain& toolchain, const fs::path& scratch) {
  Plan plan = (toolchain.compiler.family == "msvc" ? make_msvc_plan : make_gnu_plan)(blueprint, toolchain, scratch);
  if (blueprint.records_inputs && blueprint.has_own_flags) plan.folder = blueprint.folder;
  return plan;
}

std::string unit_stem(const Plan& plan) {
  return to_utf8(plan.scratch / ("opsmith_unit_" + std::to_string(plan.compiles.size())));
}

std::string label_of(const Unit& unit) { return unit.isa.empty() ? unit.source : unit.source + " for " + unit.isa; }

Strings gencode_arguments(const Toolchain& toolchain, int feature_cap) {
  // sm_90's machine code runs on no other capability, so it may as well have that one's own instructions (wgmma).
  std::vector<Architecture> codes = toolchain.architectures;
  const auto is_capped = [&](const Architecture& code) { return feature_cap != 0 && code.capability > feature_cap; };
  for (Architecture& code : codes) {
    if (is_capped(code)) {
      code = {code.ptx ? feature_cap : code.capability, '\0', code.ptx};
    } else if (code == Architecture{90}) {
      code.suffix = 'a';
    }
  }
  sort_and_merge(codes);
  Strings arguments;
  for (const Architecture& code : codes) {
    const Architecture source{is_capped(code) ? feature_cap : code.capability, code.suffix, true};
    arguments.push_back("-gencode=arch=" + name_of(source) + ",code=" + name_of(code));
  }
  return arguments;
}

}  // namespace opsmith
