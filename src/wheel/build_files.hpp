// What a project's build scripts say of CUDA, as far as their text shows it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace opsmith {

// Every file under the folder, the shallowest first, but none in a hidden folder or an environment.
std::vector<std::filesystem::path> own_files(const std::filesystem::path& root);

bool cmake_needs_torch(const std::filesystem::path& root);

// The CMake argument that would switch CUDA on, as "-DUSE_CUDA=ON". Empty if none is found.
std::string cuda_switch_of(const std::filesystem::path& root);

// Where it chooses GPU architectures itself, as "setup.py:12". Empty if no such line is found.
std::string own_architectures_of(const std::filesystem::path& root);

}  // namespace opsmith
