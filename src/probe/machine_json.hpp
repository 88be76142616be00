// A machine's facts as JSON and back. docs/report-facts.md describes the form.
#pragma once

#include <nlohmann/json.hpp>

#include "probe/machine.hpp"

namespace opsmith {

nlohmann::ordered_json machine_to_json(const Machine& machine);

// A missing key is a fact that is not known, and an unknown key is ignored. Throws Error, naming the key, for a value
// of the wrong type.
Machine machine_from_json(const nlohmann::ordered_json& facts);

}  // namespace opsmith
