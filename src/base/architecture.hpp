// What GPU code was compiled for. resolve/architecture.hpp parses, names and compares these.
#pragma once

namespace opsmith {

struct Architecture {
  int capability = 0;  // 10 * major + minor, as in sm_86
  char suffix = '\0';  // 'a' for that capability alone, 'f' for its family
  bool ptx = false;    // left for the driver to compile, rather than machine code

  friend bool operator==(const Architecture&, const Architecture&) = default;
};

}  // namespace opsmith
