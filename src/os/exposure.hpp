// Whether other users could change what a path leads to.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace opsmith {

struct Exposure {
  std::filesystem::path path;  // the file, folder or link at fault
  std::string reason;          // "every user can write to it"
  std::string fix;             // a command
};

// The first weak point on the way to `path`, links followed; the way ends at a part that does not exist. The
// administrator is trusted, as are a group of one and a folder such as /tmp, where nobody can replace another's files.
std::optional<Exposure> find_exposure(const std::filesystem::path& path);

}  // namespace opsmith
