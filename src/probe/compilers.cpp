#include "probe/compilers.hpp"

#include <algorithm>
#include <future>
#include <span>
#include <tuple>

#include "os/environment.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"
#include "os/user_path.hpp"
#include "probe/msvc.hpp"
#include "probe/ordering.hpp"
#include "probe/paths.hpp"
#include "probe/windows_names.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// A variable holds one path, perhaps with spaces in it, or several words.
Compiler named_by(const std::string& variable, const std::string& setting) {
  Compiler compiler{.origin = variable + "=" + setting, .variable = variable};
  const auto find = [&](const std::string& name) {
    return find_program(path_from_utf8(name).has_parent_path() ? to_utf8(path_in_variable(variable, name)) : name);
  };
  Command command = find(setting) ? Command{setting} : split(setting, " \t");
  if (const auto program = command.empty() ? std::nullopt : find(command[0])) {
    command[0] = to_utf8(*program);
    compiler.command = command;
  } else if (is_folder(path_in_variable(variable, setting))) {
    compiler.problem = "it is a folder, not a program";
  } else {
    compiler.problem = is_file(path_in_variable(variable, setting)) ? "it is not executable" : "no such program";
  }
  return compiler;
}

// "g++-12" and "clang++-16", but not "g++-mapper-server".
bool has_version_in_name(std::string_view name) {
  return (name.starts_with("g++-") || name.starts_with("clang++-")) && parse_version(name.substr(name.find('-') + 1));
}

// The compilers that a plain name does not reach.
std::vector<fs::path> other_programs() {
  std::vector<fs::path> folders = search_path();
  if (const std::string prefix = environment_variable("CONDA_PREFIX"); !prefix.empty()) {
    folders.push_back(path_from_utf8(prefix) / "bin");
  }
  std::vector<fs::path> programs;
  std::vector<fs::path> listed;
  for (const fs::path& folder : folders) {
    // WSL puts Windows' folders on PATH, and they take seconds to list.
    const bool on_windows_drive = to_utf8(folder).starts_with("/mnt/c/");
    if (on_windows_drive || std::count(listed.begin(), listed.end(), real_path(folder)) > 0) continue;
    listed.push_back(real_path(folder));
    std::error_code error;
    // Not list_folder, since sorting thousands of paths would cost more than asking a compiler.
    std::vector<fs::path> found;
    for (fs::directory_iterator item(folder, error), end; !error && item != end; item.increment(error)) {
      if (item->path().native().find('+') == std::string::npos) continue;
      const std::string name = file_name(item->path());
      const bool is_hidden_one = name == "g++" || name == "clang++";
      if (is_hidden_one || has_version_in_name(name) || name.ends_with("-conda-linux-gnu-g++")) {
        found.push_back(item->path());
      }
    }
    std::sort(found.begin(), found.end());
    programs.insert(programs.end(), found.begin(), found.end());
  }
  // Red Hat's gcc-toolset-13 and devtoolset-11.
  for (const fs::path& toolset : list_folder("/opt/rh")) programs.push_back(toolset / "root/usr/bin/g++");
  return programs;
}

// Some programs act by the name that they are called by: clang as a C or a C++ compiler, ccache as any compiler.
bool same_compiler(const fs::path& one, const fs::path& other) {
  if (!same_file(one, other)) return false;
  const std::string real = file_name(real_path(one));
  if (real.ends_with("ccache") || real == "distcc" || real == "icecc") return one.filename() == other.filename();
  const auto is_cpp = [](const fs::path& path) { return file_name(path).find("++") != std::string::npos; };
  return is_cpp(one) == is_cpp(other);
}

void add_if_new(std::vector<Compiler>& compilers, const std::string& name) {
  const std::optional<fs::path> program = find_program(name);
  const auto is_it = [&](const Compiler& known) {
    return known.command.size() == 1 && same_compiler(path_from_utf8(known.command[0]), *program);
  };
  if (program && std::none_of(compilers.begin(), compilers.end(), is_it)) {
    compilers.push_back({.origin = to_utf8(*program), .command = {to_utf8(*program)}});
  }
}

void read_macros(Compiler& compiler, const std::string& macros) {
  const auto value = [&](const std::string& name) {
    return parse_count(field_of(macros, "#define " + name).value_or("")).value_or(0);
  };
  // These pose as gcc or clang, whose limits say nothing about them.
  const bool poses = value("__INTEL_COMPILER") + value("__NVCOMPILER") > 0 || value("__INTEL_LLVM_COMPILER") > 0;
  if (!poses && value("__clang__") != 0) {
    compiler.family = "clang";
    compiler.number = {value("__clang_major__"), value("__clang_minor__"), value("__clang_patchlevel__")};
  } else if (!poses && value("__GNUC__") != 0) {
    compiler.family = "gcc";
    compiler.number = {value("__GNUC__"), value("__GNUC_MINOR__"), value("__GNUC_PATCHLEVEL__")};
  }
  compiler.processor = value("__x86_64__") != 0 ? "x86_64" : value("__aarch64__") != 0 ? "aarch64" : "other";
  compiler.system = value("_WIN32") != 0 ? "windows" : "linux";
  compiler.glibc_minor = value("__GLIBC_MINOR__");
  compiler.libstdcxx = value("_GLIBCXX_RELEASE");
}

std::string preprocessor_problem(const Answer& answer) {
  const auto mentions = [&](const std::string& word) { return answer.output.find(word) != std::string::npos; };
  if (answer.failure.empty()) return mentions("#define __cplusplus") ? "" : "it does not answer as a C++ compiler";
  if (mentions("cc1plus") && mentions("exec")) return "it has no C++ front end (cc1plus)";
  // gcc says "climits: No such file", and clang "'climits' file not found".
  const auto lacks = [&](const std::string& header) { return mentions(header + ": ") || mentions(header + "' "); };
  if (lacks("climits") || lacks("c++config.h")) return "it has no C++ standard headers";
  if (lacks("features.h")) return "it has no C library headers";
  return "it " + answer.failure;
}

enum Question : size_t { kVersion, kMacros, kArchive, kQuestions };

void add_questions(std::vector<Command>& questions, const Command& command) {
  // <climits> is the smallest header that names both the C and the C++ library. The input is empty.
  for (const Command& arguments : {Command{"--version"}, Command{"-x", "c++", "-dM", "-E", "-include", "climits", "-"},
                                   Command{"-print-file-name=libstdc++.a"}}) {
    Command& question = questions.emplace_back(command);
    question.insert(question.end(), arguments.begin(), arguments.end());
  }
}

void read_answers(Compiler& compiler, std::span<const Answer> answers) {
  const std::string& failure = answers[kVersion].failure;
  compiler.problem = failure.empty() ? preprocessor_problem(answers[kMacros]) : "it " + failure;
  if (!compiler.problem.empty()) return;
  compiler.version = first_line_of(answers[kVersion].output);
  read_macros(compiler, answers[kMacros].output);
  // The answer is the bare name when there is no such file.
  const fs::path archive = path_from_utf8(first_line_of(answers[kArchive].output));
  compiler.has_static_runtime = archive.is_absolute() && is_file(archive);
}

void ask(std::vector<Compiler>& compilers, std::chrono::milliseconds patience) {
  std::vector<Command> questions;
  std::vector<Compiler*> asked;
  std::vector<std::future<void>> microsofts;
  for (Compiler& compiler : compilers) {
    if (!compiler.problem.empty()) continue;
    if (runs_cl(compiler.command)) {
      microsofts.push_back(std::async(std::launch::async, ask_msvc, std::ref(compiler), patience));
    } else {
      add_questions(questions, asked.emplace_back(&compiler)->command);
    }
  }
  const std::vector<Answer> answers = ask_all(questions, patience);
  std::span<const Answer> left = answers;
  for (Compiler* compiler : asked) {
    read_answers(*compiler, left.first(kQuestions));
    left = left.subspan(kQuestions);
  }
  for (std::future<void>& answer : microsofts) answer.get();
}

// The numbers of different families cannot be compared, and gcc suits nvcc best.
bool comes_before(const Compiler& one, const Compiler& other) {
  return std::tuple(one.family == "gcc", one.number) > std::tuple(other.family == "gcc", other.number);
}

}  // namespace

std::vector<Compiler> probe_compilers(Search search, std::chrono::milliseconds patience, const Platform& platform) {
  std::vector<Compiler> compilers;
  for (const char* variable : {"CUDAHOSTCXX", "CXX"}) {
    const std::string setting = environment_variable(variable);
    if (!setting.empty()) compilers.push_back(named_by(variable, setting));
  }
  const size_t named = compilers.size();
  const auto wants_more = [&] { return search != Search::kFirstCompilers || compilers.size() == named; };
  const bool on_windows = platform.system == "windows";
  if (on_windows) add_if_new(compilers, "cl.exe");
  if (on_windows && wants_more()) {
    for (const Compiler& found : find_msvc(platform, patience)) {
      if (!found.problem.empty()) {
        compilers.push_back(found);
      } else if (wants_more()) {
        add_if_new(compilers, found.command[0]);
      }
    }
  }
  for (const char* name : {"g++", "c++", "clang++"}) {
    // On Windows c++.exe is a copy of one of the others, not a link that could be recognised.
    if (on_windows && std::string_view(name) == "c++") continue;
    if (wants_more()) add_if_new(compilers, program_name(name, platform));
  }
  const auto plain = static_cast<std::ptrdiff_t>(compilers.size());
  if (search != Search::kFirstCompilers && !on_windows) {
    for (const fs::path& program : other_programs()) add_if_new(compilers, to_utf8(program));
  }
  ask(compilers, patience);
  sort_stably(compilers.begin() + plain, compilers.end(), comes_before);
  return compilers;
}

std::vector<Compiler> probe_cross_compilers(const std::vector<std::string>& triples,
                                            std::chrono::milliseconds patience) {
  std::vector<Compiler> compilers;
  if (const std::string setting = environment_variable("CXX"); !setting.empty())
    compilers.push_back(named_by("CXX", setting));
  constexpr int kOldest = 11;
  constexpr int kNewest = 20;
  for (const std::string& triple : triples) {
    // Debian's other MinGW has no std::mutex.
    for (const char* name : {"-g++-posix", "-g++", "-clang++"}) add_if_new(compilers, triple + name);
    for (int release = kNewest; release >= kOldest; --release)
      add_if_new(compilers, triple + "-g++-" + std::to_string(release));
  }
  ask(compilers, patience);
  return compilers;
}

}  // namespace opsmith
