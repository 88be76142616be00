#include "check/script.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "base/text.hpp"
#include "os/json_file.hpp"

namespace opsmith::check {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;
constexpr int64_t kMostElements = int64_t{1} << 22;

// A JSON value that knows where it is, so that each mistake can say so.
struct Node {
  const Json* json;
  std::string place;

  [[noreturn]] void reject(const std::string& complaint) const {
    throw Error((place.empty() ? "the file" : "\"" + place + "\"") + " " + complaint);
  }

  bool has(const std::string& key) const { return json->contains(key); }

  Node operator[](const std::string& key) const {
    if (!json->is_object()) reject("must be an object");
    if (!has(key)) reject("needs the key \"" + key + "\"");
    return {&json->at(key), place.empty() ? key : place + "." + key};
  }

  std::vector<std::string> keys() const {
    if (!json->is_object()) reject("must be an object");
    std::vector<std::string> names;
    for (const auto& item : json->items()) names.push_back(item.key());
    return names;
  }

  void allow_only(const std::vector<std::string>& known) const {
    for (const std::string& key : keys()) {
      if (std::ranges::count(known, key) == 0) (*this)[key].reject("is not a key; those here are " + join(known, ", "));
    }
  }

  std::vector<Node> items() const {
    if (!json->is_array()) reject("must be a list");
    std::vector<Node> nodes;
    for (const Json& item : *json) nodes.push_back({&item, place + "[" + std::to_string(nodes.size()) + "]"});
    return nodes;
  }

  std::string text() const {
    if (!json->is_string()) reject("must be a string in quotes");
    if (json->get<std::string>().find('\0') != std::string::npos) reject("holds a null character");
    return json->get<std::string>();
  }

  int64_t integer() const {
    if (!json->is_number_integer() || (json->is_number_unsigned() && json->get<int64_t>() < 0)) {
      reject("must be a whole number that fits in an int64");
    }
    return json->get<int64_t>();
  }

  OpsmithValue scalar() const {
    if (json->is_boolean()) return {.kind = OPSMITH_BOOL, .count = 0, .as = {.integer = json->get<bool>() ? 1 : 0}};
    if (json->is_number_float()) return {.kind = OPSMITH_FLOAT, .count = 0, .as = {.real = json->get<double>()}};
    if (!json->is_number()) reject("must be a number, true or false");
    return {.kind = OPSMITH_INT, .count = 0, .as = {.integer = integer()}};
  }
};

ElementType read_type(const Node& node) {
  std::vector<std::string> names;
  for (const ElementType& type : kElementTypes) {
    if (node.text() == type.name) return type;
    names.emplace_back(type.name);
  }
  node.reject("must be one of " + join(names, ", "));
}

uint64_t read_element(const Node& node, const ElementType& type) {
  const Json& json = *node.json;
  if (type.is_float()) {
    if (json == "nan" || json == "inf" || json == "-inf") return float_bits(type, std::stod(node.text()));
    if (!json.is_number()) node.reject(R"(must be a number, "nan", "inf" or "-inf")");
    return float_bits(type, json.get<double>());
  }
  const int64_t value = json.is_boolean() ? node.scalar().as.integer : node.integer();
  const auto bits = static_cast<uint64_t>(value);
  if (integer_value(type, bits) != value || (type.code == OPSMITH_TYPE_BOOL && bits > 1)) {
    node.reject(std::string("does not fit in ") + type.name);
  }
  return bits;
}

std::vector<uint64_t> read_elements(const Node& node, const TensorData& tensor) {
  std::vector<uint64_t> elements(tensor.elements.size());
  if (!node.json->is_array()) {
    std::ranges::fill(elements, read_element(node, tensor.type));
  } else if (node.json->size() == elements.size()) {
    std::ranges::transform(node.items(), elements.begin(),
                           [&](const Node& item) { return read_element(item, tensor.type); });
  } else {
    node.reject("has " + std::to_string(node.json->size()) + " numbers, but the shape needs " +
                std::to_string(elements.size()));
  }
  return elements;
}

class Reader {
 public:
  Script read(const Node& top) {
    if (*top["format"].json != kFormat) {
      top["format"].reject("must be " + std::to_string(kFormat) + "; a later format needs a later opsmith");
    }
    top.allow_only({"format", "calls"});
    for (const Node& call : top["calls"].items()) script_.calls.push_back(read_call(call));
    const auto can_fail = [](const Call& call) {
      return !call.expectations.empty() || call.returns.kind != OPSMITH_NONE;
    };
    if (std::ranges::none_of(script_.calls, can_fail)) top["calls"].reject(R"(needs an "expect" or a "returns")");
    return std::move(script_);
  }

 private:
  Call read_call(const Node& node) {
    node.allow_only({"function", "arguments", "returns", "tolerance", "name", "backend"});
    Call call;
    call.function = node["function"].text();
    if (node.has("returns")) call.returns = node["returns"].scalar();
    if (node.has("tolerance")) {
      const Node tolerance = node["tolerance"];
      call.tolerance = tolerance.json->is_number() ? tolerance.json->get<double>() : -1;
      if (call.tolerance < 0) tolerance.reject("must be a number, zero or more");
    }
    if (node.has("backend")) {
      call.only_on = parse_backend(node["backend"].text());
      if (!call.only_on) node["backend"].reject("must be cpu or cuda");
    }
    const Node arguments = node["arguments"];
    for (const std::string& name : arguments.keys()) call.arguments[name] = read_argument(arguments[name], name, call);
    remember(node, pointing_to(OPSMITH_HANDLE, script_.calls.size()));
    return call;
  }

  Argument read_argument(const Node& node, const std::string& label, Call& call) {
    if (node.json->is_null()) return {};
    if (node.json->is_string()) return {.value = {.kind = OPSMITH_STRING, .count = 0, .as = {}}, .text = node.text()};
    if (node.json->is_primitive()) return {.value = node.scalar()};
    if (node.json->is_array()) {
      Argument list{.value = {.kind = OPSMITH_LIST, .count = 0, .as = {}}};
      for (const Node& item : node.items()) {
        list.items.push_back(read_argument(item, label + "[" + std::to_string(list.items.size()) + "]", call));
      }
      return list;
    }
    Argument argument = node.has("use") ? recall(node) : read_tensor(node);
    if (node.has("expect")) {
      if (argument.value.kind != OPSMITH_TENSOR) node["expect"].reject("is for tensors, but this is a handle");
      TensorData& tensor = script_.tensors[argument.source];
      call.expectations.push_back({label, argument.source, read_elements(node["expect"], tensor)});
      if (unset_.erase(argument.source) > 0) {
        std::ranges::transform(call.expectations.back().elements, tensor.elements.begin(),
                               [&](uint64_t wanted) { return unlike(tensor.type, wanted); });
      }
    }
    return argument;
  }

  Argument read_tensor(const Node& node) {
    node.allow_only({"type", "shape", "values", "expect", "name"});
    TensorData tensor{read_type(node["type"]), {}, {}};
    int64_t count = 1;
    for (const Node& axis : node["shape"].items()) {
      const int64_t size = tensor.shape.emplace_back(axis.integer());
      if (size < 0) axis.reject("must not be negative");
      if (size > room_ / count) axis.reject("takes the check past " + std::to_string(kMostElements) + " elements");
      count *= std::max<int64_t>(size, 1);
    }
    room_ -= count;
    if (std::ranges::count(tensor.shape, 0) == 0) tensor.elements.assign(count, unlike(tensor.type, 0));
    if (node.has("values")) {
      tensor.elements = read_elements(node["values"], tensor);
    } else {
      unset_.insert(script_.tensors.size());
    }
    script_.tensors.push_back(std::move(tensor));
    Argument argument = pointing_to(OPSMITH_TENSOR, script_.tensors.size() - 1);
    remember(node, argument);
    return argument;
  }

  static Argument pointing_to(int32_t kind, size_t source) {
    return {.value = {.kind = kind, .count = 0, .as = {}}, .source = source};
  }

  void remember(const Node& node, const Argument& argument) {
    if (node.has("name") && !named_.emplace(node["name"].text(), argument).second) node["name"].reject("is taken");
  }

  Argument recall(const Node& node) const {
    node.allow_only({"use", "expect"});
    const auto found = named_.find(node["use"].text());
    if (found == named_.end()) node["use"].reject(R"(is not the "name" of an earlier tensor or call)");
    return found->second;
  }

  Script script_;
  std::map<std::string, Argument> named_;
  std::set<size_t> unset_;  // tensors with neither values nor, so far, an expectation
  int64_t room_ = kMostElements;
};

}  // namespace

Script read_script(const std::filesystem::path& file) {
  const Json document = read_json_file(file);
  try {
    return Reader().read({&document, ""});
  } catch (const Error& error) {
    throw Error(to_utf8(file) + ": " + error.what());
  }
}

}  // namespace opsmith::check
