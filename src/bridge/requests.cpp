#include "bridge/requests.hpp"

#include <algorithm>
#include <utility>

#include "runtime/call_error.hpp"

namespace opsmith::bridge {
namespace {

// Takes numpy's integers too, but no float.
Ref as_python_integer(PyObject* number, const std::string& name) {
  if (PyIndex_Check(number) == 0) raise(PyExc_TypeError, name + " must be an int, but is a " + type_name(number));
  return Ref::take(PyNumber_Index(number));
}

std::optional<uint64_t> to_seed(PyObject* seed) {
  if (seed == Py_None) return std::nullopt;
  return PyLong_AsUnsignedLongLongMask(as_python_integer(seed, "seed").get());
}

Ref from_logprobs(const std::vector<engine::Logprob>& logprobs) {
  if (logprobs.empty()) return Ref::share(Py_None);
  Ref rows = Ref::take(PyTuple_New(std::ssize(logprobs)));
  Py_ssize_t index = 0;
  for (const engine::Logprob& each : logprobs) {
    Ref row = Ref::take(Py_BuildValue("idi", each.token, static_cast<double>(each.logprob), each.rank));
    PyTuple_SetItem(rows.get(), index++, row.release());
  }
  return rows;
}

}  // namespace

int64_t to_count(PyObject* number, const std::string& name) {
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(as_python_integer(number, name).get(), &overflow);
  if (overflow != 0) runtime::refuse(name + " must fit in 64 bits");
  return value;
}

double to_real(PyObject* number, const std::string& name) {
  if (PyNumber_Check(number) == 0) raise(PyExc_TypeError, name + " must be a number, but is a " + type_name(number));
  const double value = PyFloat_AsDouble(number);
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

std::optional<int64_t> to_optional_count(PyObject* number_or_none, const std::string& name) {
  if (number_or_none == Py_None) return std::nullopt;
  return to_count(number_or_none, name);
}

std::vector<int32_t> to_tokens(PyObject* iterable, const std::string& name) {
  const Ref items = Ref::take(PySequence_Tuple(iterable));
  const std::string each = "each of " + name;
  std::vector<int32_t> tokens(static_cast<size_t>(PyTuple_Size(items.get())));
  Py_ssize_t index = 0;
  for (int32_t& token : tokens) {
    const int64_t value = to_count(PyTuple_GetItem(items.get(), index++), each);
    if (!std::in_range<int32_t>(value)) runtime::refuse(std::to_string(value) + " is out of range for " + name);
    token = static_cast<int32_t>(value);
  }
  return tokens;
}

std::vector<float> to_embeddings(PyObject* bytes) {
  const char* start = PyBytes_AsString(bytes);
  if (start == nullptr) throw PythonError();
  std::vector<float> values(static_cast<size_t>(PyBytes_Size(bytes)) / sizeof(float));
  std::copy_n(start, values.size() * sizeof(float), reinterpret_cast<char*>(values.data()));
  return values;
}

engine::SamplingParams to_sampling_params(PyObject* params) {
  const auto real = [&](const char* name) { return to_real(attribute(params, name).get(), name); };
  const auto count = [&](const char* name) { return to_count(attribute(params, name).get(), name); };
  const auto optional = [&](const char* name) { return to_optional_count(attribute(params, name).get(), name); };
  return {.temperature = real("temperature"),
          .top_p = real("top_p"),
          .min_p = real("min_p"),
          .repetition_penalty = real("repetition_penalty"),
          .top_k = count("top_k"),
          .n = count("n"),
          .min_tokens = count("min_tokens"),
          .max_tokens = optional("max_tokens"),
          .logprobs = optional("logprobs"),
          .seed = to_seed(attribute(params, "seed").get()),
          .stop_token_ids = to_tokens(attribute(params, "stop_token_ids").get(), "stop_token_ids"),
          .ignore_eos = is_true(attribute(params, "ignore_eos"))};
}

Ref from_output(const engine::Output& output, int64_t prompt) {
  if (!output.token) {
    const bool failed = output.finish == engine::Finish::kFailed;
    throw runtime::CallError(failed ? output.status : OPSMITH_FAILED,
                             "prompt " + std::to_string(prompt) + ": " + (failed ? output.error : "it was aborted"));
  }
  const char* finish = output.finish == engine::Finish::kStop     ? "stop"
                       : output.finish == engine::Finish::kLength ? "length"
                                                                  : nullptr;
  return Ref::take(Py_BuildValue("LiizOL", static_cast<long long>(prompt), output.sample, *output.token, finish,
                                 from_logprobs(output.logprobs).get(), static_cast<long long>(output.cached_tokens)));
}

}  // namespace opsmith::bridge
