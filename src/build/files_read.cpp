#include "build/files_read.hpp"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/decoder.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

std::set<std::string> parse_source_dependencies(const fs::path& file) try {
  return nlohmann::json::parse(decode_text(read_file(file))).at("Data").at("Includes").get<std::set<std::string>>();
} catch (const nlohmann::json::exception& error) {
  throw Error("cannot read the compiler's list of headers in " + to_utf8(file) + ": " + error.what());
}

// Linkers print "file", "(archive)member", "archive(member)" or "-lname (file)". A thin archive's member is a file too.
std::vector<std::string> files_in_trace(const std::string& line, const fs::path& folder) {
  std::vector<std::string> parts = {line};
  if (const size_t close = line.rfind(')'); line.starts_with('(') && close != std::string::npos) {
    parts.insert(parts.end(), {line.substr(1, close - 1), line.substr(close + 1)});
  } else if (const size_t open = line.rfind('('); line.ends_with(')') && open != std::string::npos) {
    parts.insert(parts.end(), {line.substr(0, open), line.substr(open + 1, line.size() - open - 2)});
  }
  std::erase_if(parts, [&](const std::string& part) { return !is_file(folder / path_from_utf8(part)); });
  return parts;
}

}  // namespace

std::set<std::string> parse_dependencies(std::string_view rule) {
  std::set<std::string> files;
  std::string word;
  bool past_target = false;
  for (size_t at = 0; at <= rule.size(); ++at) {
    const std::string_view pair = rule.substr(at, 2);
    if (pair == "\\ " || pair == "\\#" || pair == "$$") {
      word += rule[++at];
    } else if (at < rule.size() && std::string_view(" \t\r\n").find(rule[at]) == std::string_view::npos) {
      word += rule[at];
    } else {
      if (past_target && !word.empty() && word != "\\") files.insert(word);
      past_target = past_target || word.ends_with(':');
      word.clear();
    }
  }
  return files;
}

std::set<std::string> files_compiled(const fs::path& scratch) {
  std::set<std::string> files;
  for (const fs::path& file : list_folder(scratch)) {
    if (file.extension() == ".d") files.merge(parse_dependencies(read_file(file)));
    if (file.extension() == ".json") files.merge(parse_source_dependencies(file));
  }
  std::erase_if(files, [&](const std::string& file) { return file.starts_with(to_utf8(scratch)); });
  return files;
}

std::set<std::string> take_files_linked(std::string& output, const fs::path& folder) {
  std::set<std::string> files;
  std::vector<std::string> rest;
  for (const std::string& line : split(output, "\r\n")) {
    const std::vector<std::string> named = files_in_trace(line, folder);
    files.insert(named.begin(), named.end());
    // With -flto, the objects that the linker made are gone by now.
    if (named.empty() && !line.ends_with(".o")) rest.push_back(line);
  }
  output = join(rest, "\n");
  return files;
}

}  // namespace opsmith
