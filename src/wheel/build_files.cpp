#include "wheel/build_files.hpp"

#include <algorithm>
#include <cctype>
#include <sstream>

#include "base/text.hpp"
#include "os/fields.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

using Words = std::vector<std::string>;

bool is_cmake_script(const fs::path& file) {
  return file.filename() == "CMakeLists.txt" || file.extension() == ".cmake";
}

// The project's own build scripts. CMake writes others, which repeat what the build was given.
std::vector<fs::path> build_scripts(const fs::path& root) {
  std::vector<fs::path> files = own_files(root);
  std::erase_if(files, [&](const fs::path& file) {
    const std::string name = to_utf8(file.filename());
    const fs::path relative = file.lexically_relative(root);
    return !(is_cmake_script(file) || name == "setup.py" || name == "build.py" || name == "Makefile") ||
           *relative.begin() == "build" || std::count(relative.begin(), relative.end(), "CMakeFiles") > 0;
  });
  return files;
}

// A CMake command that is on one line, as its name and arguments.
Words cmake_words(const std::string& line) {
  Words words = split(line.substr(0, line.find('#')), " \t\r()\",");
  if (!words.empty()) words[0] = lower_case(words[0]);
  return words;
}

// option(USE_CUDA "..." OFF), or set(COMPUTE_BACKEND "cpu" CACHE STRING "... (cpu, cuda)").
std::string cuda_switch_in(const Words& words) {
  const auto is_in_name = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  if (words.size() < 3 || !std::ranges::all_of(words[1], is_in_name)) return {};
  const std::string name = upper_case(words[1]);
  if (words[0] == "option" && (name.ends_with("CUDA") || name.ends_with("CUDA_ENABLED")) &&
      name.find("NO_") == std::string::npos && name.find("DISABLE") == std::string::npos &&
      upper_case(words.back()) != "ON") {
    return "-D" + words[1] + "=ON";
  }
  if (words[0] != "set" || lower_case(words[2]) != "cpu" || std::ranges::count(words, "CACHE") == 0) return {};
  const auto cuda = std::ranges::find_if(words, [](const std::string& word) { return lower_case(word) == "cuda"; });
  return cuda == words.end() ? "" : "-D" + words[1] + "=" + *cuda;
}

bool chooses_architectures(const std::string& line) {
  const std::string text = join(split(line.substr(0, line.find('#')), " \t\"'"), "");
  const auto has_number_after = [&](std::string_view flag) {
    const size_t at = text.find(flag);
    return at != std::string::npos && std::isdigit(static_cast<unsigned char>(text[at + flag.size()])) != 0;
  };
  const Words words = cmake_words(line);
  return has_number_after("arch=compute_") || has_number_after("-arch=sm_") || has_number_after("-archsm_") ||
         has_number_after("CUDA_ARCHITECTURES") || has_number_after("CUDA_ARCHITECTURES=") ||
         has_number_after("TORCH_CUDA_ARCH_LIST]=") ||
         (words.size() > 2 && words[0] == "set" && words[1] == "CMAKE_CUDA_ARCHITECTURES");
}

}  // namespace

std::vector<fs::path> own_files(const fs::path& root) {
  std::vector<fs::path> files;
  std::vector<fs::path> folders = {root};
  for (size_t done = 0; done < folders.size(); ++done) {
    for (fs::path& path : list_folder(folders[done])) {
      std::error_code ignored;
      if (!fs::is_directory(fs::symlink_status(path, ignored))) {
        files.push_back(std::move(path));
      } else if (!to_utf8(path.filename()).starts_with('.') && path.filename() != "site-packages" &&
                 !is_file(path / "pyvenv.cfg") && !fs::exists(path / "conda-meta", ignored)) {
        folders.push_back(std::move(path));
      }
    }
  }
  return files;
}

bool cmake_needs_torch(const fs::path& root) {
  return std::ranges::any_of(split(lower_case(read_if_there(root / "CMakeLists.txt")), "\r\n"), [](const auto& line) {
    const Words words = cmake_words(line);
    return words.size() > 1 && words[0] == "find_package" && words[1] == "torch";
  });
}

std::string cuda_switch_of(const fs::path& root) {
  for (const fs::path& file : build_scripts(root)) {
    if (!is_cmake_script(file)) continue;
    for (const std::string& line : split(read_if_there(file), "\r\n")) {
      if (std::string argument = cuda_switch_in(cmake_words(line)); !argument.empty()) return argument;
    }
  }
  return {};
}

std::string own_architectures_of(const fs::path& root) {
  for (const fs::path& file : build_scripts(root)) {
    std::istringstream lines(read_if_there(file));
    size_t number = 1;
    for (std::string line; std::getline(lines, line); ++number) {
      if (chooses_architectures(line)) return to_utf8(file.lexically_relative(root)) + ":" + std::to_string(number);
    }
  }
  return {};
}

}  // namespace opsmith
