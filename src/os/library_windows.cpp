#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"
#include "os/library.hpp"
#include "os/system_windows.hpp"
#include "os/windows_words.hpp"

namespace opsmith {

namespace fs = std::filesystem;
using namespace windows;

namespace {

struct Loaded {
  HMODULE module;
  DWORD code;
};

// Neither it nor what it needs is looked for in the current folder, where anyone may have left a DLL.
Loaded load(const fs::path& file) {
  const bool has_folder = file.has_parent_path();
  const std::wstring name = has_folder ? system_path(file) : file.native();
  // A damaged file would otherwise bring up a dialogue box.
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
  const HMODULE module = LoadLibraryExW(
      name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (has_folder ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0));
  const DWORD code = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  return {module, code};
}

// A toolkit's installer makes its DLLs known through PATH alone.
Loaded load_with_needs_from_path(const fs::path& file) {
  std::vector<DLL_DIRECTORY_COOKIE> added;
  for (const fs::path& folder : search_path()) {
    if (const DLL_DIRECTORY_COOKIE cookie = folder.is_absolute() ? AddDllDirectory(folder.c_str()) : nullptr) {
      added.push_back(cookie);
    }
  }
  const Loaded loaded = load(file);
  for (const DLL_DIRECTORY_COOKIE cookie : added) RemoveDllDirectory(cookie);
  return loaded;
}

Loaded load_from_anywhere(const fs::path& file) {
  const Loaded loaded = load(file);
  if (loaded.module != nullptr || loaded.code != ERROR_MOD_NOT_FOUND) return loaded;
  if (file.has_parent_path()) return load_with_needs_from_path(file);
  for (const fs::path& folder : search_path()) {
    if (folder.is_absolute() && is_file(folder / file)) return load(folder / file);
  }
  return loaded;
}

void* symbol_in(HMODULE module, const char* name) {
  return module == nullptr ? nullptr : reinterpret_cast<void*>(GetProcAddress(module, name));
}

// The DLLs that a loaded one names in its table of imports.
std::vector<HMODULE> imports_of(HMODULE module) {
  const auto* base = reinterpret_cast<const char*>(module);
  const auto* headers =
      reinterpret_cast<const IMAGE_NT_HEADERS*>(base + reinterpret_cast<const IMAGE_DOS_HEADER*>(base)->e_lfanew);
  const DWORD table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  std::vector<HMODULE> imports;
  if (table == 0) return imports;
  for (const auto* row = reinterpret_cast<const IMAGE_IMPORT_DESCRIPTOR*>(base + table); row->Name != 0; ++row) {
    imports.push_back(GetModuleHandleW(widen(base + row->Name).c_str()));
  }
  return imports;
}

}  // namespace

Library::Library(const fs::path& file) {
  const Loaded loaded = load_from_anywhere(file);
  handle_ = loaded.module;
  if (handle_ != nullptr) return;
  // The system has one code for both.
  const bool lacks_another = loaded.code == ERROR_MOD_NOT_FOUND && file.has_parent_path() && is_file(file);
  throw Error("cannot load a library: " + to_utf8(file) + ": " +
              (lacks_another ? "a DLL that it needs is missing: " : "") + reason_of(loaded.code));
}

Library::~Library() {
  if (handle_ != nullptr && unload_) FreeLibrary(static_cast<HMODULE>(handle_));
}

void* Library::symbol(const char* name) const { return symbol_in(static_cast<HMODULE>(handle_), name); }

void* find_loaded_symbol(const char* library, const char* name) {
  const HMODULE module = GetModuleHandleW(widen(library).c_str());
  if (module == nullptr) return nullptr;
  if (void* address = symbol_in(module, name)) return address;
  for (const HMODULE needed : imports_of(module)) {
    if (void* address = symbol_in(needed, name)) return address;
  }
  return nullptr;
}

fs::path own_binary() {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                     reinterpret_cast<const wchar_t*>(&load), &module);
  const std::wstring name =
      text_from([&](wchar_t* text, DWORD room) { return GetModuleFileNameW(module, text, room); });
  return path_from_utf8(without_long_prefix(narrow(name)));
}

}  // namespace opsmith
