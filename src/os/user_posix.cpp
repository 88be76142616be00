#include <pwd.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "os/environment.hpp"
#include "os/user.hpp"

namespace opsmith {

User current_user() {
  User user{{environment_variable("USER"), environment_variable("LOGNAME"), environment_variable("SUDO_USER")},
            {environment_variable("HOME")}};
  std::error_code ignored;
  user.homes.push_back(std::filesystem::canonical(user.homes[0], ignored).string());

  passwd record{};
  passwd* found = nullptr;
  std::array<char, 1 << 14> strings{};
  if (getpwuid_r(getuid(), &record, strings.data(), strings.size(), &found) == 0 && found != nullptr) {
    user.names.emplace_back(record.pw_name);
    user.homes.emplace_back(record.pw_dir);
  }
  std::erase(user.names, "");
  std::erase(user.homes, "");
  return user;
}

}  // namespace opsmith
