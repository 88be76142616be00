// What the *_windows.cpp files share.
#pragma once

#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace opsmith::windows {

// What is not valid in the encoding becomes U+FFFD.
std::wstring widen(std::string_view text, UINT code_page = CP_UTF8);
std::string narrow(std::wstring_view text);

std::string reason_of(DWORD code);
// Read `code` before anything else can change it: even making `what` might.
[[noreturn]] void throw_system_error(const std::string& what, DWORD code);

// The path as the system's functions need it: full, and with the prefix that lifts the limit on its length if need be.
std::wstring system_path(const std::filesystem::path& path);

// For the functions that fill a buffer and, if it is too small, return at least its size. Empty on failure.
template <class Fill>
std::wstring text_from(Fill fill) {
  for (std::wstring text(MAX_PATH, L'\0');; text.resize(text.size() * 2)) {
    const DWORD length = fill(text.data(), static_cast<DWORD>(text.size()));
    if (length < text.size()) return text.substr(0, length);
  }
}

// For those that no import library is sure to offer. Null if the system lacks it.
template <class Function>
Function* system_function(const wchar_t* library, const char* name) {
  return reinterpret_cast<Function*>(reinterpret_cast<void*>(GetProcAddress(GetModuleHandleW(library), name)));
}

// Owns a handle, which may be what a failed call gave.
class Handle {
 public:
  explicit Handle(HANDLE raw = nullptr) : raw_(raw == INVALID_HANDLE_VALUE ? nullptr : raw) {}
  Handle(Handle&& other) noexcept : raw_(std::exchange(other.raw_, nullptr)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(raw_, other.raw_);
    return *this;
  }
  ~Handle() {
    if (raw_ != nullptr) CloseHandle(raw_);
  }

  explicit operator bool() const { return raw_ != nullptr; }
  HANDLE get() const { return raw_; }

 private:
  HANDLE raw_;
};

// Others may still read, write, rename and remove the file, as on POSIX. Children do not inherit the handle.
Handle open_file(const std::filesystem::path& file, DWORD access, DWORD disposition, DWORD flags = 0);

bool write_all(HANDLE stream, std::string_view bytes);
bool is_console(HANDLE stream);

// As find_program, on a PATH that need not be ours.
std::optional<std::filesystem::path> find_program_on(const std::string& name, const std::string& folders);

// Makes one folder, which other users cannot write to even if they can to its parent. Gives the system's error code.
DWORD make_own_folder(const std::filesystem::path& folder);

}  // namespace opsmith::windows
