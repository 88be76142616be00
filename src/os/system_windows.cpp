#include "os/system_windows.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "os/windows_words.hpp"

namespace opsmith::windows {

std::wstring widen(std::string_view text, UINT code_page) {
  const auto convert = [&](wchar_t* wide, int room) {
    return MultiByteToWideChar(code_page, 0, text.data(), static_cast<int>(text.size()), wide, room);
  };
  std::wstring wide(static_cast<size_t>(convert(nullptr, 0)), L'\0');
  convert(wide.data(), static_cast<int>(wide.size()));
  return wide;
}

std::string narrow(std::wstring_view text) {
  const auto convert = [&](char* bytes, size_t room) {
    return static_cast<size_t>(WideCharToMultiByte(CP_UTF8, 0, text.data(), static_cast<int>(text.size()), bytes,
                                                   static_cast<int>(room), nullptr, nullptr));
  };
  std::string bytes(convert(nullptr, 0), '\0');
  convert(bytes.data(), bytes.size());
  return bytes;
}

std::string reason_of(DWORD code) {
  std::array<wchar_t, 1024> buffer{};
  constexpr DWORD kOneLine = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  FormatMessageW(kOneLine, nullptr, code, 0, buffer.data(), static_cast<DWORD>(buffer.size()), nullptr);
  std::string reason = narrow(buffer.data());
  reason.erase(reason.find_last_not_of(". \r\n") + 1);
  if (const size_t blank = reason.find("%1"); blank != std::string::npos) reason.replace(blank, 2, "it");
  // The text is in the user's language; the number can be looked up in any.
  return reason + (reason.empty() ? "" : " ") + "(error " + std::to_string(code) + ")";
}

void throw_system_error(const std::string& what, DWORD code) { throw Error(what + ": " + reason_of(code)); }

std::wstring system_path(const std::filesystem::path& path) {
  // A folder must leave room for a name of 8.3 characters.
  constexpr size_t kLongestPlain = MAX_PATH - 13;
  const std::wstring full =
      text_from([&](wchar_t* text, DWORD room) { return GetFullPathNameW(path.c_str(), room, text, nullptr); });
  return full.size() <= kLongestPlain ? full : widen(with_long_prefix(narrow(full)));
}

Handle open_file(const std::filesystem::path& file, DWORD access, DWORD disposition, DWORD flags) {
  Handle opened;
  DWORD code = ERROR_SUCCESS;
  {
    const std::wstring name = system_path(file);
    opened = Handle(CreateFileW(name.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                                disposition, flags, nullptr));
    code = GetLastError();
  }
  SetLastError(code);
  return opened;
}

bool write_all(HANDLE stream, std::string_view bytes) {
  constexpr size_t kMostAtOnce = size_t{1} << 24;
  for (DWORD count = 0; !bytes.empty(); bytes.remove_prefix(count)) {
    const auto size = static_cast<DWORD>(std::min(bytes.size(), kMostAtOnce));
    if (!WriteFile(stream, bytes.data(), size, &count, nullptr)) return false;
  }
  return true;
}

bool is_console(HANDLE stream) {
  DWORD mode = 0;
  return GetConsoleMode(stream, &mode) != 0;
}

}  // namespace opsmith::windows
