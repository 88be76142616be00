// The engine's requests and outputs, from and to Python.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bridge/python.hpp"
#include "engine/request.hpp"

namespace opsmith::bridge {

// These raise TypeError or ValueError, and call the value `name`.
int64_t to_count(PyObject* number, const std::string& name);
double to_real(PyObject* number, const std::string& name);
std::optional<int64_t> to_optional_count(PyObject* number_or_none, const std::string& name);
std::vector<int32_t> to_tokens(PyObject* iterable, const std::string& name);

// From a bytes object that holds float32 values.
std::vector<float> to_embeddings(PyObject* bytes);

// From an object with the attributes of opsmith.SamplingParams.
engine::SamplingParams to_sampling_params(PyObject* params);

// (prompt, sample, token, finish reason, logprobs, cached tokens), as _bridge.pyi has it. Throws CallError for an
// output that failed or was aborted.
Ref from_output(const engine::Output& output, int64_t prompt);

}  // namespace opsmith::bridge
