#include <dlfcn.h>
#include <link.h>

#include <string>

#include "base/error.hpp"
#include "os/library.hpp"
#include "os/user_path.hpp"

namespace opsmith {

Library::Library(const std::filesystem::path& file) : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw Error(std::string("cannot load a library: ") + dlerror());
}

Library::~Library() {
  if (handle_ != nullptr && unload_) dlclose(handle_);
}

void* Library::symbol(const char* name) const { return dlsym(handle_, name); }

void* find_loaded_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* address = dlsym(handle, name);
  dlclose(handle);
  return address;
}

std::filesystem::path own_binary() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_binary), &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
  // The loader keeps no name for the main program.
  const bool in_library = map != nullptr && map->l_name[0] != '\0';
  // A library's name is relative if it was found through such an entry of LD_LIBRARY_PATH.
  return in_library ? starting_folder() / map->l_name : std::filesystem::read_symlink("/proc/self/exe");
}

}  // namespace opsmith
