// torch's CPU threads. A second pool beside them would fight their spinning for the same cores.
#pragma once

#include <cstdint>

#include "opsmith/abi.h"
#include "runtime/threads.hpp"

namespace opsmith::bridge {

class TorchPool {
 public:
  // Looks into the torch that the process has loaded.
  TorchPool();

  bool is_reachable() const;

  // `count` must be what torch reports on the calling thread. Valid while this object lives.
  runtime::Threads threads(int32_t count);

 private:
  using Body = void (*)(void*);

  void run(const runtime::Loop& loop) const;

  // torch 2.10 and later.
  int32_t (*parallel_for_)(int64_t begin, int64_t end, int64_t grain, OpsmithTask task, void* closure) = nullptr;
  // The OpenMP runtime of earlier ones, entered as gcc's code does, or on Windows as MSVC's does.
  void (*run_team_)(Body body, void* data, unsigned threads, unsigned flags) = nullptr;
  void (*fork_team_)(int in_parallel, int arguments, Body body, ...) = nullptr;
  int (*team_size_)() = nullptr;
  int (*place_in_team_)() = nullptr;
};

}  // namespace opsmith::bridge
