// A folder of stand-in tools, with the environment cleared so that it names no others.
#pragma once

#include <cstdlib>
#include <map>
#include <optional>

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
    for (const auto& [name, value] : saved_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void unset(const std::string& name) {
    const char* value = std::getenv(name.c_str());
    saved_.emplace(name, value == nullptr ? std::nullopt : std::optional<std::string>(value));
    unsetenv(name.c_str());
  }

  void set(const std::string& name, const std::string& value) {
    unset(name);
    setenv(name.c_str(), value.c_str(), 1);
  }

  std::string at(const std::string& name) const { return std::filesystem::weakly_canonical(tree_ / "") / name; }
  void write(const std::string& name, const std::string& content = "") const { tree_.write(name, content); }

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
  Tree tree_;
  std::map<std::string, std::optional<std::string>> saved_;
};

}  // namespace opsmith
