// What all calls in one interpreter share. Use it with the GIL held.
#pragma once

#include <memory>

#include "bridge/python.hpp"
#include "bridge/torch.hpp"
#include "runtime/thread_pool.hpp"

namespace opsmith::bridge {

class ModuleState {
 public:
  ModuleState();

  // Null until the program has imported torch.
  Torch* torch();

  // For a call from this thread, now.
  runtime::Threads threads();

  PyObject* handle_type() const { return handle_type_.get(); }

 private:
  Ref modules_;
  Ref torch_name_;
  Ref handle_type_;
  std::unique_ptr<Torch> torch_;
  runtime::ThreadPool pool_;
};

}  // namespace opsmith::bridge
