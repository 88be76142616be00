// An op that reports what it was given, so that tests can see each side of a call.
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <thread>

#include "opsmith/op.hpp"

namespace {

using opsmith::Context;
using opsmith::List;
using opsmith::Tensor;
using opsmith::Type;

void scale(const Context& context, const Tensor& x, const Tensor& out, double factor) {
  x.has_type(Type::kFloat32).has_shape({opsmith::kAnySize});
  out.has_type(Type::kFloat32).has_shape_of(x);
  context.parallel_for(x.count(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      out.data<float>()[index * out.stride(0)] = x.data<float>()[index * x.stride(0)] * static_cast<float>(factor);
    }
  });
}

// Writes the type's code and bits, the address, the shape and the strides.
void describe(const Context& /*context*/, const Tensor& x, const Tensor& facts) {
  auto* next = facts.has_type(Type::kInt64).has_shape({3 + 2 * x.ndim()}).is_contiguous().data<int64_t>();
  *next++ = static_cast<int>(x.type()) >> 8;
  *next++ = static_cast<int>(x.type()) & 0xff;
  *next++ = reinterpret_cast<intptr_t>(x.data());
  for (int axis = 0; axis < x.ndim(); ++axis) *next++ = x.size(axis);
  for (int axis = 0; axis < x.ndim(); ++axis) *next++ = x.stride(axis);
}

// Returns how many targets were not None.
int64_t fill_each(const Context& /*context*/, const List<Tensor>& targets, const List<double>& values) {
  int64_t filled = 0;
  for (int64_t item = 0; item < targets.size(); ++item) {
    const Tensor target = targets[item];
    if (!target) continue;
    auto* elements = target.has_type(Type::kFloat32).is_contiguous().data<float>();
    for (int64_t index = 0; index < target.count(); ++index) elements[index] = static_cast<float>(values[item]);
    ++filled;
  }
  return filled;
}

// Adds to each target its own amount, `base` if there is one, and `times` the length of `text`; or subtracts all that.
void shift_each(const Context& /*context*/, const List<Tensor>& targets, const Tensor& base,
                const List<double>& amounts, int64_t times, const char* text, bool subtract) {
  auto common = static_cast<double>(times * static_cast<int64_t>(std::strlen(text)));
  if (base) common += *base.has_type(Type::kFloat32).has_shape({1}).data<float>();
  for (int64_t item = 0; item < targets.size(); ++item) {
    const Tensor target = targets[item];
    if (!target) continue;
    const auto shift = static_cast<float>(subtract ? -common - amounts[item] : common + amounts[item]);
    auto* elements = target.has_type(Type::kFloat32).is_contiguous().data<float>();
    for (int64_t index = 0; index < target.count(); ++index) elements[index] += shift;
  }
}

int64_t total(const Context& /*context*/, const List<int64_t>& terms) {
  int64_t sum = 0;
  for (int64_t index = 0; index < terms.size(); ++index) sum += terms[index];
  return sum;
}

bool is_given(const Context& /*context*/, const Tensor& x) { return static_cast<bool>(x); }
bool negate(const Context& /*context*/, bool flag) { return !flag; }
double halve(const Context& /*context*/, double number) { return number / 2; }
int64_t byte_count(const Context& /*context*/, const char* text) { return static_cast<int64_t>(std::strlen(text)); }
int64_t isa(const Context& context) { return context.isa(); }
int64_t threads(const Context& context) { return context.threads(); }

void fail(const Context& /*context*/, int64_t status, const char* message) {
  throw opsmith::OpError(static_cast<int32_t>(status), message);
}

// Marks each element with the thread that ran it.
void sign(const Context& context, const Tensor& marks) {
  auto* elements = marks.has_type(Type::kInt64).is_contiguous().data<int64_t>();
  context.parallel_for(marks.count(), 1, [&](int64_t begin, int64_t end) {
    const auto mark = static_cast<int64_t>(std::hash<std::thread::id>()(std::this_thread::get_id()));
    for (int64_t index = begin; index < end; ++index) elements[index] = mark;
  });
}

// Raises the first flag, and returns once someone else has raised the second.
void meet(const Context& /*context*/, const Tensor& flags) {
  auto* elements = flags.has_type(Type::kInt32).has_shape({2}).is_contiguous().data<int32_t>();
  std::atomic_ref(elements[0]).store(1);
  while (std::atomic_ref(elements[1]).load() == 0) std::this_thread::yield();
}

// Points into its tensors, and when destroyed copies its source's value to `farewell`.
class Reader : public opsmith::Handle {
 public:
  Reader(const float* source, float* farewell) : source_(source), farewell_(farewell) {}
  ~Reader() override { *farewell_ = *source_; }

  float value() const { return *source_; }

 private:
  const float* source_;
  float* farewell_;
};

Reader* make_reader(const Context& /*context*/, const List<Tensor>& sources, const Tensor& farewell) {
  return new Reader(sources[0].has_type(Type::kFloat32).has_shape({1}).data<float>(),
                    farewell.has_type(Type::kFloat32).has_shape({1}).data<float>());
}

double read_all(const Context& /*context*/, const List<Reader>& readers) {
  double sum = 0;
  for (int64_t index = 0; index < readers.size(); ++index) sum += readers[index].value();
  return sum;
}

double read_one(const Context& /*context*/, const Reader& reader) { return reader.value(); }

}  // namespace

OPSMITH_OP(opsmith::function<scale>("scale", "(Tensor x, Tensor! out, float factor)"),
           opsmith::function<describe>("describe", "(Tensor x, Tensor! facts)"),
           opsmith::function<fill_each>("fill_each", "(Tensor!?[] targets, float[] values) -> int"),
           opsmith::function<shift_each>(
               "shift_each", "(Tensor!?[] targets, Tensor? self, float[] amounts, int times, str in, bool subtract)"),
           opsmith::function<total>("total", "(int[] terms) -> int"),
           opsmith::function<is_given>("is_given", "(Tensor? x) -> bool"),
           opsmith::function<negate>("negate", "(bool flag) -> bool"),
           opsmith::function<halve>("halve", "(float number) -> float"),
           opsmith::function<byte_count>("byte_count", "(str text) -> int"), opsmith::function<isa>("isa", "() -> int"),
           opsmith::function<threads>("threads", "() -> int"),
           opsmith::function<fail>("fail", "(int status, str message)"),
           opsmith::function<sign>("sign", "(Tensor! marks)"), opsmith::function<meet>("meet", "(Tensor! flags)"),
           opsmith::function<make_reader>("make_reader", "(Tensor[] sources, Tensor! farewell) -> Handle"),
           opsmith::function<read_all>("read_all", "(Handle[] readers) -> float"),
           opsmith::function<read_one>("read_one", "(Handle reader) -> float"))
