#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <string_view>

#include "os/exposure.hpp"

namespace opsmith {

namespace fs = std::filesystem;

namespace {

// The system gives up after as many, so nothing can be opened through more.
constexpr int kMaxLinks = 40;

// Many distributions give each user a group of the same name, and then a umask that lets it write.
bool is_private_group(gid_t group_id, uid_t owner_id) {
  std::array<char, 4096> owner_text{};
  std::array<char, 4096> group_text{};
  passwd owner_record{};
  group group_record{};
  passwd* owner = nullptr;
  group* members = nullptr;
  getpwuid_r(owner_id, &owner_record, owner_text.data(), owner_text.size(), &owner);
  getgrgid_r(group_id, &group_record, group_text.data(), group_text.size(), &members);
  if (owner == nullptr || members == nullptr || owner->pw_gid != group_id) return false;
  const std::string_view name = owner->pw_name;
  for (char** member = members->gr_mem; *member != nullptr; ++member) {
    if (*member != name) return false;
  }
  return members->gr_name == name;
}

// With an access list, the group's bits cover everyone that it names.
bool has_access_list(const fs::path& path) { return getxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) > 0; }

std::string shell_word(const fs::path& path) {
  std::string word = "'";
  for (const char letter : path.string()) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

std::optional<Exposure> judge(const fs::path& path, const struct stat& facts) {
  if (facts.st_uid != geteuid() && facts.st_uid != 0) {
    return Exposure{path, "it belongs to user " + std::to_string(facts.st_uid),
                    "sudo chown -h " + std::to_string(geteuid()) + " " + shell_word(path)};
  }
  if (S_ISLNK(facts.st_mode) || (S_ISDIR(facts.st_mode) && (facts.st_mode & S_ISVTX) != 0)) return std::nullopt;
  // A device such as /dev/null is open to all, but holds nothing.
  if (!S_ISDIR(facts.st_mode) && !S_ISREG(facts.st_mode)) return std::nullopt;
  const std::string fix = "chmod go-w " + shell_word(path);
  if ((facts.st_mode & S_IWOTH) != 0) return Exposure{path, "every user can write to it", fix};
  if ((facts.st_mode & S_IWGRP) != 0 && (has_access_list(path) || !is_private_group(facts.st_gid, facts.st_uid))) {
    return Exposure{path, "its group can write to it", fix};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Exposure> find_exposure(const fs::path& path) {
  const fs::path whole = fs::absolute(path);
  std::deque<fs::path> ahead(whole.begin(), whole.end());
  fs::path here;
  for (int links = 0; !ahead.empty() && links <= kMaxLinks;) {
    // `here` holds no link, so ".." means what it seems to.
    const fs::path next = (here / ahead.front()).lexically_normal();
    ahead.pop_front();
    struct stat facts = {};
    if (lstat(next.c_str(), &facts) != 0) break;
    if (auto exposure = judge(next, facts)) return exposure;
    if (S_ISLNK(facts.st_mode)) {
      const fs::path target = fs::read_symlink(next);
      ahead.insert(ahead.begin(), target.begin(), target.end());
      ++links;
    } else {
      here = next;
    }
  }
  return std::nullopt;
}

}  // namespace opsmith
