// What torch.utils.cpp_extension asks of a build. It changes from release to release, so it is read from the source.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace opsmith {

// What the source does not say is empty.
struct TorchRules {
  int standard = 17;
  // By CUDA release ("12.8"), the first major version of the compiler that torch refuses.
  std::map<std::string, int> gcc_below{};
  std::map<std::string, int> clang_below{};
  std::vector<std::string> architectures{};  // "8.6", "9.0a"
};

TorchRules parse_torch_rules(const std::string& source);

// Of the first torch in Python's folders.
TorchRules read_torch_rules(const std::vector<std::filesystem::path>& site_folders);

}  // namespace opsmith
