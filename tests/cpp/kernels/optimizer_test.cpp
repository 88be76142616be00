#include "bundled_op.hpp"

namespace opsmith::kernels {
namespace {

constexpr double kRate = 0.125;
constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.99;
constexpr double kAdamEpsilon = 1e-3;
constexpr double kDecay = 0.0625;
constexpr int kStep = 3;

struct Element {
  double param, grad, first, second;
};

// As the papers have them.
Element stepped(const std::string& rule, Element old) {
  const bool decoupled = rule == "adamw" || rule == "lion";
  const double grad = old.grad + (decoupled ? 0 : kDecay * old.param);
  const double param = old.param * (decoupled ? 1 - kRate * kDecay : 1);
  const double first = kBeta1 * old.first + (1 - kBeta1) * grad;
  if (rule == "lion") {
    return {param - std::copysign(kRate, first), old.grad, kBeta2 * old.first + (1 - kBeta2) * grad, old.second};
  }
  if (rule == "adagrad") {
    const double sum = old.second + grad * grad;
    return {param - kRate * grad / (std::sqrt(sum) + kAdamEpsilon), old.grad, old.first, sum};
  }
  const double second = kBeta2 * old.second + (1 - kBeta2) * grad * grad;
  const double root = std::sqrt(second / (1 - std::pow(kBeta2, kStep)));
  return {param - kRate * first / (1 - std::pow(kBeta1, kStep)) / (root + kAdamEpsilon), old.grad, first, second};
}

void step(BundledOp& op, const std::string& rule, const Array& param, const Array& grad, const Array& first,
          const Array& second, double decay) {
  const List none;
  op.call("step", rule.c_str(), List{argument(param)}, List{argument(grad)},
          rule == "adagrad" ? none : List{argument(first)}, rule == "lion" ? none : List{argument(second)}, none, none,
          false, none, kStep, kRate, kBeta1, kBeta2, kAdamEpsilon, decay, 0.0, true, false, nullptr, nullptr, nullptr,
          -1, false);
}

void check_step(BundledOp& op, const std::string& rule, Type type, int64_t length) {
  const Array arrays[] = {Array::random(type, {length}, 1), Array::random(type, {length}, 2),
                          Array::random(type, {length}, 3), Array::random(type, {length}, 4, 0.1, 1)};
  Values expected[] = {arrays[0].values(), arrays[1].values(), arrays[2].values(), arrays[3].values()};
  auto& [param, grad, first, second] = expected;
  for (size_t at = 0; at < param.size(); ++at) {
    const Element next = stepped(rule, {param[at], grad[at], first[at], second[at]});
    param[at] = next.param;
    first[at] = next.first;
    second[at] = next.second;
  }
  step(op, rule, arrays[0], arrays[1], arrays[2], arrays[3], kDecay);
  for (int role = 0; role < 4; ++role) EXPECT_TRUE(is_close(arrays[role], expected[role], 1e-6)) << rule << " " << role;
}

TEST_P(Kernels, OptimizersFollowTheirRules) {
  BundledOp op("optimizer", GetParam());
  for (const char* rule : {"adam", "adamw", "lion", "adagrad"}) {
    for (const Type type : kFloatTypes) {
      for (const int64_t length : kLengths) check_step(op, rule, type, length);
    }
  }
}

TEST_P(Kernels, SquaresAddUp) {
  BundledOp op("optimizer", GetParam());
  for (const Type type : kFloatTypes) {
    for (const int64_t length : kLengths) {
      const Array grad = Array::random(type, {length}, 5);
      const Array sums(Type::kFloat64, {1024});
      op.call("add_squares", List{argument(grad)}, sums);
      double difference = 0;
      for (const double sum : sums.values()) difference += sum;
      for (const double value : grad.values()) difference -= value * value;
      EXPECT_NEAR(difference, 0, 1e-10) << name_of(type) << " " << length;
    }
  }
}

TEST_P(Kernels, LambStretchesItsStepToTheWeightsLength) {
  BundledOp op("optimizer", GetParam());
  for (const int64_t length : kLengths) {
    const Array param = Array::random(Type::kFloat32, {length}, 6), grad = Array::random(Type::kFloat32, {length}, 7);
    const Array first(Type::kFloat32, {length}), second(Type::kFloat32, {length});
    const Array sums(Type::kFloat64, {2, 1024}), ratio(Type::kFloat32, {1});
    // With betas of 0 and no eps, the direction is the gradient's sign, so the ratio is the weights' RMS.
    Values expected = param.values();
    const Values grads = grad.values();
    double squares = 0;
    for (const double value : expected) squares += value * value;
    const double rms = std::sqrt(squares / static_cast<double>(length));
    for (size_t at = 0; at < grads.size(); ++at) expected[at] -= std::copysign(kRate * rms, grads[at]);
    op.call("lamb", param, grad, first, second, nullptr, sums, ratio, 1, kRate, 0.0, 0.0, 0.0, false, 0.0, true, 1.0,
            0.0, 10.0);
    EXPECT_TRUE(is_close(param, expected, 1e-6)) << length;
  }
}

// The square's last bit survives only if the product is not rounded before the sum.
TEST_P(Kernels, OnlyTheVectorCopiesFuse) {
  BundledOp op("optimizer", GetParam());
  const Array param(Type::kFloat32, {1});
  const Array grad(Type::kFloat32, {1}, {1 + 0x1p-12});
  const Array sum(Type::kFloat32, {1}, {-1});
  step(op, "adagrad", param, grad, sum, sum, 0);
  EXPECT_EQ(sum.values()[0], 0x1p-11 + (GetParam() == OPSMITH_ISA_BASELINE ? 0 : 0x1p-24));
}

}  // namespace
}  // namespace opsmith::kernels
