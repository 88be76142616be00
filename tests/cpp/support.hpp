// What the builder's tests share.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "os/files.hpp"
#include "runtime/error_message.hpp"

namespace opsmith {

using runtime::fails_saying;

// A temporary folder to lay files out in.
class Tree {
 public:
  std::filesystem::path operator/(const std::string& name) const { return scratch_.path() / name; }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((*this / name).parent_path());
    write_file(*this / name, content);
  }

 private:
  ScratchFolder scratch_{temporary_folders()[0]};
};

}  // namespace opsmith
