#include "exec/variables.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "exec/choice.hpp"
#include "probe/msvc.hpp"
#include "probe/paths.hpp"
#include "resolve/architecture_spelling.hpp"
#include "resolve/toolkit_code.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// True if the list means `code`, and `is_spelt_right` takes each of its items.
bool says(const std::string& list, const std::vector<Architecture>& code, char also_splits_at,
          bool (*is_spelt_right)(const std::string& item)) try {
  std::string plain = list;
  std::replace(plain.begin(), plain.end(), also_splits_at, ';');
  const std::vector<std::string> items = split(plain, ";");
  return join(items, ";") == plain && std::all_of(items.begin(), items.end(), is_spelt_right) &&
         parse_architectures(plain) == code;
} catch (const Error&) {
  return false;
}

bool is_torchs(const std::string& item) { return spell_for_torch(parse_architectures(item)) == item; }

bool is_cmakes(const std::string& item) {
  return item.find_first_not_of("0123456789af") == item.find('-') && item.find_first_of(", ") == std::string::npos;
}

class Setter {
 public:
  Setter(const Situation& situation, const Toolchain& toolchain, const ToolkitHome& home, const Lookups& lookups)
      : situation_(situation), toolchain_(toolchain), home_(home), lookups_(lookups) {}

  Settings settle() && {
    settings_.notes = toolchain_.notes;
    if (toolchain_.compiler.family == "msvc") {
      set_msvc();
    } else {
      set_cpp_compiler();
      set_c_compiler();
    }
    if (has_cuda()) {
      set_toolkit();
      set_search_paths();
      set_architectures();
    }
    set_jobs();
    // Python would hold its output back, since it writes to a pipe.
    if (given("PYTHONUNBUFFERED").empty()) settings_.variables["PYTHONUNBUFFERED"] = "1";
    return std::move(settings_);
  }

 private:
  bool has_cuda() const { return !toolchain_.architectures.empty(); }
  bool on_windows() const { return situation_.machine.system.platform.system == "windows"; }
  std::string given(const std::string& name) const {
    return value_of(situation_.inherited, on_windows() ? upper_case(name) : name);
  }

  void put_first(const std::string& name, const fs::path& folder) {
    const char separator = list_separator(situation_.machine.system.platform);
    const std::string rest = settings_.variables.contains(name) ? settings_.variables[name] : given(name);
    const bool is_first = (rest + separator).starts_with(to_utf8(folder) + separator);
    settings_.variables[name] = is_first ? rest : to_utf8(folder) + (rest.empty() ? "" : separator + rest);
  }

  // The user's value stays unless there is a `fault` in it.
  void set(const std::string& name, const std::string& value, const std::string& fault) {
    const std::string old = given(name);
    const bool stays = !old.empty() && (fault.empty() || old == value);
    settings_.variables[name] = stays ? old : value;
    if (stays || old.empty()) return;
    const auto tells_of_it = [&](const std::string& note) { return note.starts_with("not using " + name + "="); };
    if (std::none_of(settings_.notes.begin(), settings_.notes.end(), tells_of_it)) {
      settings_.notes.push_back("replacing " + name + "=" + old + " with " + value + ": " + fault);
    }
  }

  std::string fault_as_host(const std::string& setting) const {
    const fs::path program = setting.empty() ? fs::path() : lookups_.find(setting);
    return program.empty() ? "nvcc needs the name of one program" : lookups_.try_host(program);
  }

  // setuptools, torch and nvcc all take the cl that is first on PATH. Its bare name is also the one value of CC and CXX
  // that no tool splits at a space or escapes.
  void set_msvc() {
    const Compiler& msvc = toolchain_.compiler;
    settings_.variables = msvc.variables;
    // Or setuptools would run vcvars again, for the newest toolset.
    settings_.variables["DISTUTILS_USE_SDK"] = "1";
    const fs::path cl = lookups_.find(msvc.command.back());
    if (msvc.variables.empty() && !lookups_.same_file(lookups_.find("cl"), cl)) put_first("PATH", cl.parent_path());
    const auto fault_in = [&](const char* name) -> std::string {
      const std::vector<std::string> words = split(given(name), " \t");
      const bool is_bare = runs_cl(words) && words.back().find_first_of("/\\") == std::string::npos;
      return is_bare || lookups_.same_file(lookups_.find(given(name)), cl) ? "" : "it is not " + short_name(msvc);
    };
    for (const char* name : {"CC", "CXX"}) set(name, "cl", fault_in(name));
    for (const char* name : {"CUDAHOSTCXX", "NVCC_CCBIN"}) {
      if (has_cuda() && !given(name).empty()) set(name, to_utf8(cl), fault_in(name));
    }
  }

  // CXX need not be nvcc's host, so "ccache g++" can stay.
  void set_cpp_compiler() {
    std::string fault = "it does not work";
    for (const Compiler& compiler : situation_.machine.tools.compilers) {
      if (compiler.variable != "CXX") continue;
      fault = objection_to(compiler, {.platform = situation_.machine.system.platform, .is_op = false});
      if (fault.empty()) fault = torch_objection_to(compiler, toolchain_.toolkit, situation_.torch);
    }
    const std::string chosen = join(toolchain_.compiler.command, " ");
    for (std::string& note : settings_.notes) {
      if (fault.empty() && note.find("CXX=" + given("CXX") + "  ") != std::string::npos) note += " (for .cu files)";
    }
    set("CXX", chosen, fault);
    if (!has_cuda()) return;
    set("CUDAHOSTCXX", chosen, toolchain_.compiler.variable == "CUDAHOSTCXX" ? "" : "it does not suit the toolkit");
    set("NVCC_CCBIN", chosen, fault_as_host(given("NVCC_CCBIN")));
  }

  // torch hands CC to nvcc as the host compiler.
  void set_c_compiler() {
    const bool is_host = has_cuda() && situation_.torch.cuda != 0;
    Command command = toolchain_.compiler.command;
    const fs::path cpp = path_from_utf8(command.back());
    const std::string name = c_name_of(file_name(cpp));
    const fs::path beside =
        name.empty() ? fs::path() : lookups_.find(to_utf8(cpp.parent_path() / path_from_utf8(name)));
    if (!beside.empty()) command.back() = to_utf8(beside);

    const std::string old = given("CC");
    const std::vector<std::string> words = split(old, " \t");
    if (words.empty() && beside.empty() && !is_host) return;
    const bool runs = !words.empty() && !(lookups_.find(old).empty() && lookups_.find(words[0]).empty());
    set("CC", join(command, " "), !runs ? "no such program" : is_host ? fault_as_host(old) : "");
  }

  void set_toolkit() {
    const auto set_path = [&](const std::string& name, const fs::path& path) {
      const std::string fault = home_.is_view ? "builds expect the layout of NVIDIA's installer"
                                              : "it is not that of " + short_name(toolchain_.toolkit);
      // A link to nvcc from another folder is the same file, but does not work.
      const fs::path old = path_from_utf8(given(name));
      const bool same = old.is_absolute() && lookups_.same_file(old, path) &&
                        (path == home_.root || lookups_.same_file(old.parent_path(), path.parent_path()));
      set(name, to_utf8(path), same ? "" : fault);
    };
    for (const char* name : {"CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"}) set_path(name, home_.root);
    set_path("CUDACXX", home_.nvcc);
  }

  void set_search_paths() {
    const fs::path bin = home_.nvcc.parent_path();
    if (!lookups_.same_file(lookups_.find("nvcc").parent_path(), bin)) put_first("PATH", bin);
    if (!home_.link_folder.empty()) put_first(on_windows() ? "LIB" : "LIBRARY_PATH", home_.link_folder);
    if (home_.run_folder.empty()) return;
    // CMake takes nvcc's libraries to be on the loader's path, where only an installer puts them. A wheel must not
    // remember the folder, so there the linker alone is told of it, in words that both gcc and nvcc take.
    const std::string folder = to_utf8(home_.run_folder);
    if (!situation_.makes_wheel) {
      set("LD_RUN_PATH", folder, "");
    } else if (folder.find_first_of(" \t\n'\"\\$`,;&|<>()*?#") == std::string::npos) {
      settings_.variables["LDFLAGS"] =
          given("LDFLAGS") + (given("LDFLAGS").empty() ? "" : " ") + "-Xlinker -rpath-link=" + folder;
    }
  }

  // It may differ from TORCH_CUDA_ARCH_LIST on purpose.
  bool works_in_cmake(const std::string& list) const try {
    if (list == "all" || list == "all-major") return true;
    if (list == "native") return !situation_.machine.driver.gpus.empty();
    const std::vector<Architecture> code = parse_architectures(list);
    return code_for({.architectures = code}, toolchain_.toolkit).code == code && says(list, code, ';', is_cmakes);
  } catch (const Error&) {
    return false;
  }

  void set_architectures() {
    const std::vector<Architecture>& code = toolchain_.architectures;
    const bool is_overruled = !situation_.architectures.empty();
    const std::string fault = is_overruled ? "--arch comes first" : "not every tool would take it as it is";
    set("CUDAARCHS", spell_for_cmake(code), !is_overruled && works_in_cmake(given("CUDAARCHS")) ? "" : fault);
    // Packages take the variable as a request for CUDA, which such a torch cannot meet.
    if (!situation_.torch.version.empty() && situation_.torch.cuda == 0) return;
    const bool works_in_torch = says(given("TORCH_CUDA_ARCH_LIST"), code, ' ', is_torchs);
    set("TORCH_CUDA_ARCH_LIST", spell_for_torch(code), works_in_torch ? "" : fault);
  }

  void set_jobs() {
    constexpr uint64_t kGiB = uint64_t{1} << 30;
    const System& system = situation_.machine.system;
    const uint64_t per_job = (situation_.torch.version.empty() ? kGiB : 2 * kGiB) * (has_cuda() ? 2 : 1);
    const auto cores = static_cast<uint64_t>(std::max(system.cores, 1));
    std::string jobs =
        std::to_string(system.memory_free ? std::clamp<uint64_t>(*system.memory_free / per_job, 1, cores) : cores);
    const auto is_count = [&](const char* name) { return parse_count(given(name)).value_or(0) > 0; };
    const auto names = {"CMAKE_BUILD_PARALLEL_LEVEL", "MAX_JOBS"};
    for (const char* name : names) {
      if (is_count(name)) jobs = given(name);
    }
    for (const char* name : names) set(name, jobs, is_count(name) ? "" : "it is not a whole number from 1 up");
  }

  const Situation& situation_;
  const Toolchain& toolchain_;
  const ToolkitHome& home_;
  const Lookups& lookups_;
  Settings settings_;
};

}  // namespace

Settings settings_for(const Situation& situation, const Toolchain& toolchain, const ToolkitHome& home,
                      const Lookups& lookups) {
  return Setter(situation, toolchain, home, lookups).settle();
}

}  // namespace opsmith
