// Shared libraries, loaded at run time.
#pragma once

#include <filesystem>
#include <utility>

namespace opsmith {

class Library {
 public:
  // A bare file name is looked for on the system's search path. Throws Error with the loader's reason.
  explicit Library(const std::filesystem::path& file);
  Library(Library&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)), unload_(other.unload_) {}
  Library& operator=(Library&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(unload_, other.unload_);
    return *this;
  }
  ~Library();

  // Null if the library has no such symbol.
  void* symbol(const char* name) const;

  // Leaves the code in memory for the life of the process, as a library that starts threads needs.
  void keep_loaded() { unload_ = false; }

 private:
  void* handle_;
  bool unload_ = true;
};

// Looks in a library that the process has already loaded, such as "libtorch_cpu.so", and in those that it depends on.
// Loads nothing. Null if the library or the symbol is absent.
void* find_loaded_symbol(const char* library, const char* name);

// The program or shared library that this code was linked into, as an absolute path.
std::filesystem::path own_binary();

}  // namespace opsmith
