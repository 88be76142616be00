#include <algorithm>
#include <array>

#include "os/environment.hpp"
#include "os/system_windows.hpp"
#include "os/user.hpp"

namespace opsmith {

using namespace windows;

User current_user() {
  const std::string home = environment_variable("USERPROFILE");
  std::string with_slashes = home;
  std::replace(with_slashes.begin(), with_slashes.end(), '\\', '/');
  // TEMP often spells the home folder in its short form, as in C:\Users\ADMINI~1.
  const std::wstring wide = widen(home);
  const std::wstring brief =
      text_from([&](wchar_t* text, DWORD room) { return GetShortPathNameW(wide.c_str(), text, room); });
  User user{{environment_variable("USERNAME")}, {home, with_slashes, narrow(brief), environment_variable("HOME")}};

  std::array<wchar_t, 257> name{};
  if (auto room = static_cast<DWORD>(name.size()); GetUserNameW(name.data(), &room)) {
    user.names.push_back(narrow(name.data()));
  }
  std::erase(user.names, "");
  std::erase(user.homes, "");
  return user;
}

}  // namespace opsmith
