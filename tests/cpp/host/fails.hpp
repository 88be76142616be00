#pragma once

#include <gtest/gtest.h>

#include "opsmith/host.hpp"

namespace opsmith::host {

template <class Action>
testing::AssertionResult fails(int32_t status, const std::string& words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.status() == status && std::string(error.what()).find(words) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "status " << error.status() << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

template <class Action>
testing::AssertionResult refuses(const std::string& words, Action action) {
  return fails(OPSMITH_INVALID_ARGUMENT, words, action);
}

}  // namespace opsmith::host
