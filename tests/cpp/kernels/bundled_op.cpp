#include "bundled_op.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/environment.hpp"
#include "runtime/device.hpp"
#include "runtime/isa.hpp"
#include "runtime/named_call.hpp"

namespace opsmith::kernels {
namespace {

std::filesystem::path library_of(const std::string& op) {
  for (const std::string& line : split(environment_variable("KERNELS_LIBRARIES"), "\n")) {
    if (std::filesystem::path file = path_from_utf8(line); file.stem() == op + "_cpu") return file;
  }
  throw Error("KERNELS_LIBRARIES names no library of " + op + "\n  fix: run ./dev qemu");
}

// Narrowest first, which is also the order of their numbers.
std::vector<int32_t> compiled_instruction_sets() {
#if defined(__x86_64__) || defined(_M_X64)
  return {OPSMITH_ISA_BASELINE, OPSMITH_ISA_AVX2, OPSMITH_ISA_AVX512};
#elif defined(__aarch64__) || defined(_M_ARM64)
  return {OPSMITH_ISA_BASELINE, OPSMITH_ISA_NEON};
#else
  return {OPSMITH_ISA_BASELINE};
#endif
}

}  // namespace

void Kernels::SetUp() {
  if (GetParam() > runtime::detect_isa()) GTEST_SKIP() << "this processor has no " << name_of_isa(GetParam());
}

std::string name_of_isa(int32_t isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
  return kNames[isa];
}

OpsmithValue argument(std::nullptr_t /*none*/) { return {}; }
OpsmithValue argument(bool flag) { return {OPSMITH_BOOL, 0, {.integer = flag ? 1 : 0}}; }
OpsmithValue argument(int number) { return argument(int64_t{number}); }
OpsmithValue argument(int64_t number) { return {OPSMITH_INT, 0, {.integer = number}}; }
OpsmithValue argument(double number) { return {OPSMITH_FLOAT, 0, {.real = number}}; }
OpsmithValue argument(const char* text) { return {OPSMITH_STRING, 0, {.string = text}}; }
OpsmithValue argument(const Array& array) { return {OPSMITH_TENSOR, 0, {.tensor = array.tensor()}}; }
OpsmithValue argument(const List& items) {
  return {OPSMITH_LIST, static_cast<int64_t>(items.size()), {.items = items.data()}};
}

BundledOp::BundledOp(const std::string& name, int32_t isa)
    : library_(runtime::OpLibrary::load(library_of(name), runtime::kCpu)), isa_(isa) {}

OpsmithValue BundledOp::call_with(const char* function, const List& arguments) {
  runtime::Result result = library_->call(runtime::function_named(*library_, function), {.isa = isa_}, arguments);
  if (auto* handle = std::get_if<runtime::OwnedHandle>(&result)) {
    return handles_.emplace_back(std::move(*handle)).argument_for(*library_);
  }
  const auto* number = std::get_if<int64_t>(&result);
  return number != nullptr ? argument(*number) : OpsmithValue{};
}

INSTANTIATE_TEST_SUITE_P(Compiled, Kernels, testing::ValuesIn(compiled_instruction_sets()),
                         [](const auto& test) { return name_of_isa(test.param); });

}  // namespace opsmith::kernels
