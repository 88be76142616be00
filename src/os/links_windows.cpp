#include "base/text.hpp"
#include "os/files.hpp"
#include "os/links.hpp"
#include "os/system_windows.hpp"

namespace opsmith {

namespace fs = std::filesystem;
using namespace windows;

// A symbolic link needs a privilege. So a file gets a hard link, or a copy on another drive, and a folder is mirrored.
void make_link(const fs::path& target, const fs::path& link) {
  const std::string failure = "cannot make the link " + to_utf8(link);
  const fs::path source = target.is_absolute() ? target : link.parent_path() / target;
  const std::wstring from = system_path(source);
  const std::wstring to = system_path(link);
  const DWORD attributes = GetFileAttributesW(from.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES) throw_system_error(failure, GetLastError());
  if ((attributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    const std::vector<fs::path> items = list_folder(source);
    if (const DWORD code = make_own_folder(link); code != ERROR_SUCCESS) throw_system_error(failure, code);
    for (const fs::path& item : items) make_link(fs::absolute(item), link / item.filename());
  } else if (!CreateHardLinkW(to.c_str(), from.c_str(), nullptr) && !CopyFileW(from.c_str(), to.c_str(), TRUE)) {
    throw_system_error(failure, GetLastError());
  }
}

}  // namespace opsmith
