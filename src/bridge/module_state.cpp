#include "bridge/module_state.hpp"

#include <utility>

#include "bridge/handle_object.hpp"
#include "os/environment.hpp"

namespace opsmith::bridge {

ModuleState::ModuleState()
    : modules_(Ref::share(PyImport_GetModuleDict())),
      torch_name_(interned("torch")),
      handle_type_(make_handle_type()),
      pool_(usable_cores()) {}

Torch* ModuleState::torch() {
  if (torch_ != nullptr) return torch_.get();
  const Ref module = Ref::share(PyDict_GetItem(modules_.get(), torch_name_.get()));
  if (!module) return nullptr;
  std::unique_ptr<Torch> adopted = Torch::adopt(module.get());
  // Adopting runs Python, so another thread may have got here first and be using its own.
  if (torch_ == nullptr) torch_ = std::move(adopted);
  return torch_.get();
}

runtime::Threads ModuleState::threads() {
  Torch* loaded = torch();
  return loaded != nullptr ? loaded->threads(pool_.threads()) : pool_.threads();
}

}  // namespace opsmith::bridge
