// The compilers' and the linker's own lists of the files that they read. Paths are as the tools spell them.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

namespace opsmith {

// The files that a make rule depends on, as `-MD` writes one.
std::set<std::string> parse_dependencies(std::string_view rule);

// From the lists in a build's scratch folder: *.d by -MD, and *.json by cl's /sourceDependencies. Less what is in that
// folder itself.
std::set<std::string> files_compiled(const std::filesystem::path& scratch);

// Takes the lines of --trace out of the output of a linker that ran in `folder`, and gives the files in them.
std::set<std::string> take_files_linked(std::string& output, const std::filesystem::path& folder);

}  // namespace opsmith
