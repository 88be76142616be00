#include "array.hpp"

#include <cstring>
#include <utility>

namespace opsmith::kernels {
namespace {

constexpr size_t kGuardBytes = 128;
constexpr uint8_t kGuard = 0xa5;

int64_t count_of(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

bool has_format(Type type) { return type == Type::kFloat32 || type == Type::kFloat16 || type == Type::kBfloat16; }

}  // namespace

FloatFormat format_of(Type type) {
  if (type == Type::kFloat16) return {5, 10};
  return {8, type == Type::kBfloat16 ? 7 : 23};
}

Array::Array(Type type, std::vector<int64_t> shape)
    : type_(type),
      shape_(std::move(shape)),
      strides_(shape_.size(), 1),
      size_(static_cast<size_t>(count_of(shape_) * size_of(type))),
      bytes_(size_) {
  bytes_.resize(size_ + kGuardBytes, kGuard);
  for (size_t axis = shape_.size(); axis > 1; --axis) strides_[axis - 2] = strides_[axis - 1] * shape_[axis - 1];
  const auto id = static_cast<int>(type);
  tensor_ = {bytes_.data(),
             {OPSMITH_DEVICE_CPU, 0},
             static_cast<int32_t>(shape_.size()),
             {static_cast<uint8_t>(id >> 8), static_cast<uint8_t>(id), 1},
             shape_.data(),
             strides_.data(),
             0};
}

Array::Array(Type type, std::vector<int64_t> shape, const Values& values) : Array(type, std::move(shape)) {
  const auto width = static_cast<size_t>(size_of(type));
  for (size_t index = 0; index * width < size_; ++index) {
    const double value = values.at(index);
    const int64_t code = has_format(type) ? format_of(type).code_of(value) : static_cast<int64_t>(value);
    std::memcpy(&bytes_[index * width], &code, width);
  }
}

Array Array::random(Type type, std::vector<int64_t> shape, uint32_t seed, double low, double high) {
  Values values(static_cast<size_t>(count_of(shape)));
  uint64_t state = seed * uint64_t{0x9e3779b97f4a7c15};
  for (double& value : values) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    value = low + (high - low) * std::ldexp(static_cast<double>(state >> 32), -32);
  }
  return {type, std::move(shape), values};
}

Array::~Array() {
  const auto guard = bytes_.begin() + static_cast<std::ptrdiff_t>(size_);
  EXPECT_TRUE(std::count(guard, bytes_.end(), kGuard) == kGuardBytes) << "an op wrote past the end of a tensor";
}

Values Array::values() const {
  const auto width = static_cast<size_t>(size_of(type_));
  Values values;
  for (size_t at = 0; at < size_; at += width) {
    int64_t code = 0;
    std::memcpy(&code, &bytes_[at], width);
    double& value = values.emplace_back(static_cast<double>(code));
    if (has_format(type_)) value = format_of(type_).value_of(static_cast<uint32_t>(code));
    if (type_ == Type::kFloat64) std::memcpy(&value, &code, width);
  }
  return values;
}

testing::AssertionResult is_close(const Array& found, const Values& expected, double slack) {
  const Values values = found.values();
  if (values.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t index = 0; index < values.size(); ++index) {
    const double rounding = format_of(found.type()).last_place(expected[index]) / 2;
    if (std::abs(values[index] - expected[index]) <= rounding + slack) continue;
    return testing::AssertionFailure() << name_of(found.type()) << " element " << index << " of " << values.size()
                                       << " is " << values[index] << ", not " << expected[index];
  }
  return testing::AssertionSuccess();
}

}  // namespace opsmith::kernels
