// Runs the op that `opsmith new FOLDER` writes, with no Python. docs/cpp.md says how to build this.
#include <iostream>
#include <opsmith/host.hpp>
#include <vector>

namespace host = opsmith::host;

int main(int count, char** words) {
  if (count != 2) {
    std::cerr << "usage: scale OP_FOLDER\n";
    return 2;
  }
  try {
    // The first run compiles the op; later ones find it in the cache.
    const host::Op op(words[1], host::cpu(), [](const char* line) { std::cerr << line << '\n'; });

    const std::vector<float> x = {1, 2, 3, 4};
    std::vector<float> out(x.size());
    op.call("scale", host::Tensor(x.data(), {4}), host::Tensor(out.data(), {4}), 2.5);

    for (const float value : out) std::cout << value << '\n';
    return 0;
  } catch (const host::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
