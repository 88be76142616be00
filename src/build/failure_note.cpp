#include "build/failure_note.hpp"

#include <chrono>

#include "base/checksum.hpp"
#include "base/error.hpp"
#include "os/environment.hpp"
#include "os/files.hpp"

namespace opsmith {
namespace {

constexpr size_t kMaxNoteBytes = size_t{16} << 20;

std::string name_for(const GpuTarget& target) {
  uint64_t sum = checksum(describe(target));
  for (const char* variable : {"CXX", "CUDAHOSTCXX", "CUDA_HOME", "CUDA_PATH", "PATH", "CPATH", "LIBRARY_PATH"}) {
    sum = checksum(environment_variable(variable), sum);
  }
  return "failure-" + std::to_string(sum) + ".txt";
}

}  // namespace

FailureNote::FailureNote(const std::filesystem::path& slot_folder, const GpuTarget& target)
    : file_(slot_folder / name_for(target)), seen_(read()) {}

void FailureNote::throw_if_new() const {
  const std::string note = read();
  if (!note.empty() && note != seen_) throw Error(note.substr(note.find('\n') + 1));
}

void FailureNote::leave(const std::string& message) const try {
  // The first line tells two failures with the same words apart.
  replace_file(file_, std::to_string(std::chrono::system_clock::now().time_since_epoch().count()) + "\n" + message);
} catch (const Error&) {
  return;
}

void FailureNote::remove() const {
  std::error_code ignored;
  std::filesystem::remove(file_, ignored);
}

std::string FailureNote::read() const try { return read_small_file(file_, kMaxNoteBytes); } catch (const Error&) {
  return {};
}

}  // namespace opsmith
