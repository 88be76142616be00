// Python's wheel format: the file's name, and the metadata beside the payload.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace opsmith {

struct Member {
  std::string name;  // UTF-8, with "/" between folders
  std::string content;
  bool executable = false;
};

struct Distribution {
  std::string name;  // in normal form: "opsmith-op-scale"
  std::string version;
  std::string summary;
  std::string platform_tag;
  std::vector<Member> payload{};   // named from the site folder
  std::vector<Member> licenses{};  // by file name
};

// Has Python's zipfile write it, compressed and dated 1980-01-01. It arrives in `folder` whole or not at all.
std::filesystem::path write_wheel(Distribution distribution, const std::filesystem::path& python,
                                  const std::filesystem::path& folder);

}  // namespace opsmith
