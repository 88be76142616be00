#pragma once

#include <gtest/gtest.h>

#include <string>

#include "base/error.hpp"

namespace opsmith::runtime {

template <class Action>
testing::AssertionResult fails_saying(const std::string& words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace opsmith::runtime
