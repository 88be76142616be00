// What a Python project's files say of its build. None of them is run.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith {

struct Project {
  std::filesystem::path folder{};
  std::vector<std::string> build_tools{};  // its build requirements as pip reads them, less torch
  bool builds_against_torch = false;       // where there is one: the import may be optional
  bool requires_torch = false;             // as a build requirement with no condition
  bool has_cuda_sources = false;
};

bool is_python_project(const std::filesystem::path& folder);

Project read_project(const std::filesystem::path& folder);

// "flash-attn" for "Flash_Attn[extra] >=2.8".
std::string distribution_name(std::string_view requirement);

}  // namespace opsmith
