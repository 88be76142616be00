// Calls a bundled op's CPU library on one instruction set. The libraries' paths are the lines of KERNELS_LIBRARIES.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "array.hpp"
#include "runtime/op_library.hpp"

namespace opsmith::kernels {

std::string name_of_isa(int32_t isa);

using List = std::vector<OpsmithValue>;

OpsmithValue argument(std::nullptr_t none);
OpsmithValue argument(bool flag);
OpsmithValue argument(int number);
OpsmithValue argument(int64_t number);
OpsmithValue argument(double number);
OpsmithValue argument(const char* text);
OpsmithValue argument(const Array& array);
OpsmithValue argument(const List& items);
inline OpsmithValue argument(const OpsmithValue& value) { return value; }

class BundledOp {
 public:
  BundledOp(const std::string& name, int32_t isa);

  const std::shared_ptr<const runtime::OpLibrary>& library() const { return library_; }

  // A handle that it returns lasts as long as this object.
  template <class... Arguments>
  OpsmithValue call(const char* function, const Arguments&... arguments) {
    return call_with(function, {argument(arguments)...});
  }

 private:
  OpsmithValue call_with(const char* function, const List& arguments);

  std::shared_ptr<const runtime::OpLibrary> library_;
  int32_t isa_;
  std::vector<runtime::OwnedHandle> handles_;
};

// Each of its tests runs once for each instruction set that the ops are compiled for, or skips if the processor lacks
// it.
class Kernels : public testing::TestWithParam<int32_t> {
 protected:
  void SetUp() override;
};

}  // namespace opsmith::kernels
