#include "bridge/torch_pool.hpp"

#include <algorithm>

#include "bridge/torch_library.hpp"

namespace opsmith::bridge {
namespace {

// Asks for as many threads as torch's own loops do. A team of another size would make OpenMP rebuild its pool.
constexpr unsigned kUsualTeam = 0;

}  // namespace

TorchPool::TorchPool() {
  find_in_torch("torch_parallel_for", parallel_for_);
  find_in_torch("GOMP_parallel", run_team_);
  find_in_torch("_vcomp_fork", fork_team_);
  find_in_torch("omp_get_num_threads", team_size_);
  find_in_torch("omp_get_thread_num", place_in_team_);
}

bool TorchPool::is_reachable() const {
  const bool has_team = run_team_ != nullptr || fork_team_ != nullptr;
  return parallel_for_ != nullptr || (has_team && team_size_ != nullptr && place_in_team_ != nullptr);
}

runtime::Threads TorchPool::threads(int32_t count) {
  const auto parallel_for = [](void* pool, int64_t items, int64_t grain, OpsmithTask task, void* closure) {
    static_cast<const TorchPool*>(pool)->run({items, std::max<int64_t>(grain, 1), task, closure});
  };
  return {count, parallel_for, this};
}

void TorchPool::run(const runtime::Loop& loop) const {
  if (loop.parts(2) == 1) {
    loop.run_part(0, 1);
  } else if (parallel_for_ != nullptr) {
    // It fails only if the task throws, which tasks must not.
    parallel_for_(0, loop.count, loop.grain, loop.task, loop.closure);
  } else {
    auto run_own_part = [&] {
      const int32_t parts = loop.parts(team_size_());
      const int part = place_in_team_();
      if (part < parts) loop.run_part(part, parts);
    };
    const Body body = [](void* part) { (*static_cast<decltype(run_own_part)*>(part))(); };
    if (run_team_ != nullptr) {
      run_team_(body, &run_own_part, kUsualTeam, 0);
    } else {
      fork_team_(/*in_parallel=*/1, /*arguments=*/1, body, &run_own_part);
    }
  }
}

}  // namespace opsmith::bridge
