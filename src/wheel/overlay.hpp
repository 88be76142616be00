// A throw-away Python environment over the user's. It sees all their packages, and pip changes none of them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "build/observer.hpp"
#include "os/process.hpp"
#include "probe/machine.hpp"

namespace opsmith {

class Overlay {
 public:
  // Makes it in `folder`, which the caller removes. Throws Error.
  Overlay(const Python& python, const std::filesystem::path& folder, Observer observer);

  const std::filesystem::path& interpreter() const { return interpreter_; }
  // Holds what was installed here, and nothing else that can be imported.
  const std::filesystem::path& packages() const { return packages_; }
  // Where the programs that run() starts keep their temporary files.
  const std::filesystem::path& temporary() const { return temporary_; }

  // pip, with these arguments. It works in an environment that lacks pip, as those made by uv do.
  Command pip(const std::vector<std::string>& arguments) const;
  // The same for `pip install`, which may not take another torch than the user's.
  Command pip_install(const std::vector<std::string>& arguments) const;

  // Runs a script of ours that may import from pip._vendor. Its first argument is a folder to add to sys.path for that.
  Command script(const char* code, const std::vector<std::string>& arguments) const;

  // Waits for as long as it takes. Throws Error if the observer cancels.
  Finished run(const Command& command) const;

 private:
  Observer observer_;
  std::filesystem::path temporary_, interpreter_, packages_, torch_pin_, spare_pip_;
  Command pip_;
};

// An absolute path as pip takes it whole. In a plain path it reads a semicolon as a marker, and brackets as extras.
std::string file_url(const std::filesystem::path& path);

// What pip printed, from its first error on and cut to a few indented lines.
std::string gist_of(const Finished& pip);

}  // namespace opsmith
