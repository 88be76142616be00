// What the builder's tests share.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/files.hpp"
#include "os/process.hpp"
#include "runtime/error_message.hpp"

namespace opsmith {

using runtime::fails_saying;

inline std::string output_of(const Command& command, std::chrono::milliseconds timeout) {
  const Answer answer = ask_all({command}, timeout)[0];
  if (!answer.failure.empty()) throw Error(answer.failure);
  return answer.output;
}

// A temporary folder to lay files out in.
class Tree {
 public:
  std::filesystem::path operator/(const std::string& name) const { return scratch_.path() / path_from_utf8(name); }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((*this / name).parent_path());
    write_file(*this / name, content);
  }

 private:
  ScratchFolder scratch_{temporary_folders()[0]};
};

}  // namespace opsmith
