// A made-up Windows machine. Its tools are stand-ins, and so is cmd where the tests do not run on Windows.
#pragma once

#include "probe/fake_machine.hpp"
#include "probe/tools.hpp"

namespace opsmith {

class FakeWindows : public FakeMachine {
 protected:
  void SetUp() override {
    FakeMachine::SetUp();
    for (const char* name : {"INCLUDE", "LIB", "VCToolsInstallDir", "VCToolsVersion", "VSCMD_VER"}) unset(name);
    for (const auto& [name, value] : variables_starting_with("CUDA_PATH_V")) unset(name);
    set("ProgramFiles", at("Program Files"));
    set("ProgramFiles(x86)", at("Program Files (x86)"));
    if (host_platform().system == "windows") return;
    set("SystemRoot", at("Windows"));
    tool("Windows/System32/cmd.exe", "");
  }

  // stand_in/main.cpp tells how `says` is read.
  void tool(const std::string& name, const std::string& says) const {
    write(name + ".says", says);
    if (!is_file(path_at(name))) std::filesystem::copy_file(path_from_utf8(OPSMITH_STAND_IN), path_at(name));
  }

  static Tools probe(Search search, const std::vector<std::filesystem::path>& site_folders = {}) {
    return probe_tools(search, site_folders, std::chrono::minutes(1), {"windows", "x86_64"});
  }
};

}  // namespace opsmith
