#include "build/scratch.hpp"

#include "build/plan.hpp"
#include "os/error.hpp"
#include "os/files.hpp"

namespace opsmith {

namespace fs = std::filesystem;

fs::path scratch_parent(const fs::path& preferred, Backend backend) {
  if (backend == Backend::kCpu) return preferred;
  std::vector<fs::path> choices = temporary_folders();
  choices.insert(choices.begin(), preferred);
  for (const fs::path& choice : choices) {
    std::error_code error;
    if (fs::path real = fs::canonical(choice, error); !error && is_plain_path(real)) return real;
  }
  throw Error("nvcc needs a scratch folder whose path has only letters, digits and ._-+\n  fix: set TMPDIR to one");
}

}  // namespace opsmith
