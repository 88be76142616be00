#include "os/files.hpp"
#include "os/system_windows.hpp"
#include "os/tree.hpp"

namespace opsmith {

namespace fs = std::filesystem;
using namespace windows;

namespace {

// MinGW's system_category speaks of errno, and MSVC's not in UTF-8.
class SystemFaults : public std::error_category {
 public:
  const char* name() const noexcept override { return "windows"; }
  std::string message(int code) const override { return reason_of(static_cast<DWORD>(code)); }
  std::error_condition default_error_condition(int code) const noexcept override {
    if (code == ERROR_SHARING_VIOLATION) return std::errc::device_or_resource_busy;
    return {code, *this};
  }
};

std::error_code fault_of(DWORD code) {
  static const SystemFaults faults;
  return code == ERROR_SUCCESS ? std::error_code() : std::error_code(static_cast<int>(code), faults);
}

// Virus scanners and indexers hold new files open for a moment, and a killed process lets go of its own only later.
template <class Act>
DWORD with_patience(DWORD longest_pause, Act act) {
  for (DWORD pause = 1;; pause *= 2) {
    if (act()) return ERROR_SUCCESS;
    const DWORD code = GetLastError();
    const bool may_pass = code == ERROR_ACCESS_DENIED || code == ERROR_SHARING_VIOLATION || code == ERROR_DIR_NOT_EMPTY;
    if (!may_pass || pause > longest_pause) return code;
    Sleep(pause);
  }
}

bool is_absence(DWORD code) { return code == ERROR_FILE_NOT_FOUND || code == ERROR_PATH_NOT_FOUND; }

// Removing a loaded library is "denied", as if for want of rights. Opening it to write tells the two apart.
bool is_held(const fs::path& file) {
  return !open_file(file, GENERIC_WRITE, OPEN_EXISTING) && GetLastError() == ERROR_SHARING_VIOLATION;
}

}  // namespace

std::error_code move_path(const fs::path& from, const fs::path& to) {
  const std::wstring source = system_path(from);
  const std::wstring target = system_path(to);
  const DWORD flags = is_file(from) ? MOVEFILE_REPLACE_EXISTING : 0;
  return fault_of(with_patience(1024, [&] { return MoveFileExW(source.c_str(), target.c_str(), flags); }));
}

std::error_code remove_tree(const fs::path& path) {
  const std::wstring name = system_path(path);
  const DWORD attributes = GetFileAttributesW(name.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES) return is_absence(GetLastError()) ? fault_of(0) : fault_of(GetLastError());
  const bool is_folder = (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
  if (is_folder && (attributes & FILE_ATTRIBUTE_REPARSE_POINT) == 0) {
    std::error_code first;
    for (const fs::path& item : list_folder(path)) {
      if (const std::error_code fault = remove_tree(item); !first) first = fault;
    }
    if (first) return first;
  }
  if ((attributes & FILE_ATTRIBUTE_READONLY) != 0) SetFileAttributesW(name.c_str(), FILE_ATTRIBUTE_NORMAL);
  const DWORD code =
      with_patience(64, [&] { return is_folder ? RemoveDirectoryW(name.c_str()) : DeleteFileW(name.c_str()); });
  if (code == ERROR_SUCCESS || is_absence(code)) return {};
  // A removed file stays in its folder for as long as it is open.
  return fault_of(code == ERROR_DIR_NOT_EMPTY || is_held(path) ? ERROR_SHARING_VIOLATION : code);
}

std::optional<uintmax_t> size_of_file(const fs::path& file) {
  const std::wstring name = system_path(file);
  WIN32_FILE_ATTRIBUTE_DATA facts{};
  if (name.starts_with(LR"(\\.\)") || !GetFileAttributesExW(name.c_str(), GetFileExInfoStandard, &facts) ||
      (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    return std::nullopt;
  }
  if ((facts.dwFileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) != 0) {
    const Handle target = open_file(file, 0, OPEN_EXISTING);
    // The Store's programs, its Python among them, are links that can be run but not opened.
    if (!target && GetLastError() != ERROR_CANT_ACCESS_FILE) return std::nullopt;
    if (LARGE_INTEGER size{}; target && GetFileSizeEx(target.get(), &size))
      return static_cast<uintmax_t>(size.QuadPart);
  }
  return uintmax_t{facts.nFileSizeHigh} << 32 | facts.nFileSizeLow;
}

}  // namespace opsmith
