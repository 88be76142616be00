#include "os/descriptor_posix.hpp"
#include "os/links.hpp"

namespace opsmith {

void make_link(const std::filesystem::path& target, const std::filesystem::path& link) {
  if (symlink(target.c_str(), link.c_str()) != 0) throw_system_error("cannot make the link " + link.string());
}

}  // namespace opsmith
