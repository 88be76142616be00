// How a failed build reaches those who waited for it, so that they do not each fail in turn.
#pragma once

#include <filesystem>
#include <string>

#include "resolve/gpu_target.hpp"

namespace opsmith {

// A note is for one slot, one target and one setting of the variables that choose the tools. Only one that is left
// after this object was made counts, so a later attempt compiles again.
class FailureNote {
 public:
  // Make it before waiting for the slot.
  FailureNote(const std::filesystem::path& slot_folder, const GpuTarget& target);

  // Throws Error, in the words of that build, if one has failed since.
  void throw_if_new() const;

  // These two never fail: the worst that follows is one more compilation.
  void leave(const std::string& message) const;
  void remove() const;

 private:
  std::string read() const;

  std::filesystem::path file_;
  std::string seen_;
};

}  // namespace opsmith
