// Python's wheel format: the file's name, and the metadata beside the payload. Pure functions.
#pragma once

#include <string>
#include <vector>

#include "wheel/zip.hpp"

namespace opsmith {

struct Distribution {
  std::string name;  // in normal form: "opsmith-op-scale"
  std::string version;
  std::string summary;
  std::string platform_tag;
  std::vector<Member> payload{};   // named from the site folder
  std::vector<Member> licenses{};  // by file name
};

std::string wheel_name(const Distribution& distribution);
std::string wheel_bytes(Distribution distribution);

}  // namespace opsmith
