// How a refused or failed call is reported.
#pragma once

#include <cstdint>
#include <string>

#include "base/error.hpp"
#include "opsmith/abi.h"

namespace opsmith::runtime {

class CallError : public Error {
 public:
  CallError(int32_t status, const std::string& message) : Error(message), status_(status) {}

  // One of abi.h's statuses other than OPSMITH_OK.
  int32_t status() const { return status_; }

 private:
  int32_t status_;
};

[[noreturn]] inline void refuse(const std::string& message) { throw CallError(OPSMITH_INVALID_ARGUMENT, message); }

}  // namespace opsmith::runtime
