#pragma once

#include <string>
#include <vector>

namespace opsmith {

// What identifies the user. The variables and the system's records may differ, as under sudo, so each is a list.
struct User {
  std::vector<std::string> names;
  std::vector<std::string> homes;
};

User current_user();

}  // namespace opsmith
