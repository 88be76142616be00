// An op, and those of its back ends that have been used so far. Use it with the GIL held.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bridge/python.hpp"
#include "build/provide.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::bridge {

class LoadedOp {
 public:
  static constexpr const char* kCapsuleName = "opsmith.op";

  // Reads the manifest and OPSMITH_CPU, and builds nothing. `progress` will be called with each line about a build.
  LoadedOp(const std::string& name_or_folder, Ref progress);

  const std::string& name() const { return manifest_.name; }
  const std::filesystem::path& folder() const { return manifest_.folder; }
  int32_t isa() const { return isa_; }

  // Builds it if need be, with the GIL released. Valid while this object lives.
  const runtime::OpLibrary& library_for(OpsmithDevice device);

  // Raises AttributeError, listing those that `library` has, if it has none of that name.
  const runtime::Function& function_in(const runtime::OpLibrary& library, const std::string& function_name) const;

 private:
  std::filesystem::path provide_library(OpsmithDevice device) const;

  int32_t isa_;
  Ref progress_;
  Folders folders_;
  Manifest manifest_;
  std::vector<std::shared_ptr<const runtime::OpLibrary>> libraries_;
};

}  // namespace opsmith::bridge
