// The labelled logs in tests/data/logs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "os/files.hpp"

namespace opsmith::explain {

struct Sample {
  std::string name;
  std::string cause;
  std::string detail;  // that a good answer mentions
  std::string bytes;
};

inline std::string read_from_checkout(const std::string& path) {
  return read_file(path_from_utf8(CHECKOUT "/" + path));
}

inline std::vector<Sample> whole_logs() {
  std::vector<Sample> samples;
  for (const std::string& row : split(read_from_checkout("tests/data/logs/expected.tsv"), "\r\n")) {
    std::vector<std::string> fields = split(row, "\t");
    fields.resize(4);
    if (fields[0] == "file") continue;
    samples.push_back({fields[0], fields[1], fields[3], read_from_checkout("tests/data/logs/" + fields[0])});
  }
  return samples;
}

inline std::vector<Sample> wordings() {
  std::vector<Sample> samples;
  for (const std::string& line : split(read_from_checkout("tests/data/logs/wordings.txt"), "\r\n")) {
    if (line.starts_with("== ")) {
      std::vector<std::string> fields = split(line, " ");
      fields.resize(3);
      samples.push_back({"", fields[1], fields[2], ""});
    } else if (!samples.empty()) {
      samples.back().bytes += line + "\n";
      samples.back().name = samples.back().bytes;
    }
  }
  return samples;
}

}  // namespace opsmith::explain
