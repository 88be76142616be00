// An op that goes wrong on request. Its CUDA back end runs on the host, against the fake driver.
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <string_view>
#include <thread>

#include "../runtime/fake_cuda_driver.hpp"
#include "opsmith/op.hpp"

namespace {

using opsmith::Context;
using opsmith::Tensor;

char* bytes_of(const Context& context, const Tensor& tensor) {
  return static_cast<char*>(context.device().type == OPSMITH_DEVICE_CUDA ? other_side(tensor.data()) : tensor.data());
}

void copy(const Context& context, const Tensor& x, const Tensor& out, const char* request) {
  const std::string_view fault = request;
  const int64_t count = fault == "skip_last" ? x.count() - 1 : x.count();
  std::memcpy(bytes_of(context, out), bytes_of(context, x), count * size_of(x.type()));
  if (fault == "nan") *reinterpret_cast<float*>(bytes_of(context, out)) = NAN;
  if (fault == "crash") *static_cast<volatile char*>(other_side(nullptr)) = 0;
  if (fault == "exit") std::_Exit(0);
  if (fault == "hang") std::this_thread::sleep_for(std::chrono::hours(1));
  if (fault == "refuse") opsmith::reject("first line\n  fix: second \x1b[1m line");
#ifdef OPSMITH_BACKEND_CUDA
  if (fault == "kernel") fault_on_gpu();
#endif
}

int64_t device_index(const Context& context) { return context.device().index; }

}  // namespace

OPSMITH_OP(opsmith::function<copy>("copy", "(Tensor x, Tensor! out, str fault)"),
           opsmith::function<device_index>("device_index", "() -> int"))
