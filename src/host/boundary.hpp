// What libopsmith's exported functions share.
#pragma once

#include <memory>
#include <new>

#include "opsmith/host_abi.h"
#include "runtime/call_error.hpp"
#include "runtime/op_library.hpp"

namespace opsmith {

inline void send(OpsmithSink sink, const char* text) {
  if (sink.write != nullptr) sink.write(text, sink.closure);
}

// No exception may leave the library: the program has another C++ runtime.
template <class Action>
int32_t status_of(OpsmithSink sink, Action action) noexcept {
  try {
    action();
    return OPSMITH_OK;
  } catch (const runtime::CallError& error) {
    send(sink, error.what());
    return error.status();
  } catch (const std::bad_alloc&) {
    send(sink, "out of host memory");
    return OPSMITH_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    send(sink, error.what());
    return OPSMITH_FAILED;
  }
}

// Builds the op if no cache has it.
std::shared_ptr<const runtime::OpLibrary> open_library(const char* name_or_folder, OpsmithDevice device,
                                                       OpsmithSink progress);

}  // namespace opsmith
