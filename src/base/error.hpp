#pragma once

#include <stdexcept>

namespace opsmith {

// The one exception type. Its message is UTF-8 and meant for the user: what was found, what is needed, what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace opsmith
