#include "runtime/cuda_code.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/error.hpp"

namespace opsmith::runtime {
namespace {

struct KeptCode {
  std::mutex mutex;
  std::vector<std::shared_ptr<CudaCode>> libraries;
};

// Never destroyed: at exit, kernels may still be running.
KeptCode& kept_code() {
  static auto* const kept = new KeptCode;
  return *kept;
}

}  // namespace

std::shared_ptr<CudaCode> CudaCode::keep(const std::filesystem::path& file, int gpu, const CudaDriver& driver) {
  auto& [mutex, libraries] = kept_code();
  const std::scoped_lock lock(mutex);
  // A library's file is named after its op.
  std::erase_if(libraries, [&](const std::shared_ptr<CudaCode>& code) {
    const bool is_replaced = code->file_ != file && code->file_.filename() == file.filename();
    return is_replaced && code.use_count() == 1 && !code->captured_ && code->wait_for_its_kernels(driver);
  });
  const auto known = std::ranges::find(libraries, file, &CudaCode::file_);
  auto code = known != libraries.end() ? *known : libraries.emplace_back(std::make_shared<CudaCode>(file));
  code->gpus_.insert(gpu);
  return code;
}

bool CudaCode::wait_for_its_kernels(const CudaDriver& driver) const try {
  return std::ranges::all_of(gpus_, [&](int gpu) {
    const CurrentGpu current(driver, gpu);
    return driver.wait_for_gpu();
  });
} catch (const Error&) {
  return false;
}

}  // namespace opsmith::runtime
