// A folder of stand-in tools, with the environment cleared so that it names no others.
#pragma once

#include <cstdlib>
#include <map>
#include <optional>

#include "base/text.hpp"
#include "os/environment.hpp"
#include "support.hpp"

namespace opsmith {

class FakeMachine : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"CUDA_HOME", "CUDA_PATH", "CXX", "CUDAHOSTCXX", "CONDA_PREFIX", "VIRTUAL_ENV"})
      unset(name);
    set("PATH", at("bin"));
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_) assign(name, value);
  }

  void unset(const std::string& name) {
    saved_.emplace(name, has_variable(name.c_str()) ? std::optional(environment_variable(name.c_str())) : std::nullopt);
    assign(name, std::nullopt);
  }

  void set(const std::string& name, const std::string& value) {
    unset(name);
    assign(name, value);
  }

  std::filesystem::path path_at(const std::string& name) const {
    return (std::filesystem::canonical(tree_ / "") / path_from_utf8(name)).make_preferred();
  }

  std::string at(const std::string& name) const { return to_utf8(path_at(name)); }

  void write(const std::string& name, const std::string& content = "") const {
    std::filesystem::create_directories(path_at(name).parent_path());
    write_file(path_at(name), content);
  }

  void script(const std::string& name, const std::string& body) const {
    write(name, "#!/bin/sh\n" + body + "\n");
    std::filesystem::permissions(tree_ / name, std::filesystem::perms::owner_all);
  }

  void link(const std::string& name, const std::string& target) const {
    std::filesystem::create_directories((tree_ / name).parent_path());
    std::filesystem::create_symlink(at(target), tree_ / name);
  }

  // Without the machine's own, and named from the top of the folder.
  template <class Tool>
  std::vector<std::string> origins(const std::vector<Tool>& tools) const {
    std::vector<std::string> names;
    for (const Tool& tool : tools) {
      std::string name = tool.origin;
      if (const size_t top = name.find(at("")); top != std::string::npos) {
        names.push_back(name.erase(top, at("").size()));
      }
    }
    return names;
  }

 private:
  static void assign(const std::string& name, const std::optional<std::string>& value) {
#ifdef _WIN32
    _wputenv_s(path_from_utf8(name).c_str(), path_from_utf8(value.value_or("")).c_str());
#else
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
#endif
  }

  Tree tree_;
  std::map<std::string, std::optional<std::string>> saved_;
};

}  // namespace opsmith
