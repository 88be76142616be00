// ZIP archives that depend on nothing but their members.
#pragma once

#include <string>
#include <vector>

namespace opsmith {

struct Member {
  std::string name;  // UTF-8, with "/" between folders
  std::string content;
  bool executable = false;
};

// The members in this order, uncompressed and dated 1980-01-01. Throws Error beyond 4 GiB or 65,534 members.
std::string zip_archive(const std::vector<Member>& members);

}  // namespace opsmith
