// The op's functions. docs/optimizer-op.md describes them.
#include <limits>
#include <string_view>

#include "backend.hpp"
#include "cpu/counters.hpp"

namespace opsmith::optimizer {
namespace {

using Tensors = List<Tensor>;

Rule rule_named(std::string_view name, bool has_peak) {
  if (name == "adam" || name == "adamw") return has_peak ? Rule::kAmsgrad : Rule::kAdam;
  if (name == "lion") return Rule::kLion;
  require(name == "adagrad", "rule must be adam, adamw, lion or adagrad, but is \"", name.data(), "\"");
  return Rule::kAdagrad;
}

float non_negative(const char* name, double value) {
  require(value >= 0 && value <= std::numeric_limits<float>::max(), name, " must be finite and not negative, but is ",
          value);
  return static_cast<float>(value);
}

Beta beta_of(const char* name, double value, bool corrected) {
  require(value >= 0 && value < 1, name, " must be at least 0 and below 1, but is ", value);
  return {static_cast<float>(value), static_cast<float>(1 - value),
          corrected && value > 0 ? static_cast<float>(std::log(value)) : -std::numeric_limits<float>::infinity()};
}

void step(const Context& context, const char* rule_name, const Tensors& params, const Tensors& grads,
          const Tensors& first, const Tensors& second, const Tensors& peak, const Tensors& masters, bool trust_masters,
          const Tensors& steps, int64_t step_number, double lr, double beta1, double beta2, double eps,
          double weight_decay, double lr_decay, bool bias_correction, bool maximize, const Tensor& lr_factor,
          const Tensor& grad_factor, const Tensor& skip, int64_t seed, bool dry_run) {
  const Rule rule = rule_named(rule_name, peak.size() > 0);
  const bool is_adam = rule == Rule::kAdam || rule == Rule::kAmsgrad;
  const bool decoupled = rule == Rule::kLion || std::string_view(rule_name) == "adamw";
  const float decay = non_negative("weight_decay", weight_decay);
  require(step_number >= 1 || steps.size() > 0 || params.size() == 0, "step must be 1 or more, but is ", step_number);
  const Settings settings{.rule = rule,
                          .lr = non_negative("lr", lr),
                          .beta1 = beta_of("beta1", rule == Rule::kAdagrad ? 0 : beta1, is_adam && bias_correction),
                          .beta2 = beta_of("beta2", rule == Rule::kAdagrad ? 0 : beta2, is_adam && bias_correction),
                          .eps = rule == Rule::kLion ? 0 : non_negative("eps", eps),
                          .coupled_decay = decoupled ? 0 : decay,
                          .decoupled_decay = decoupled ? decay : 0,
                          .lr_decay = rule == Rule::kAdagrad ? non_negative("lr_decay", lr_decay) : 0,
                          .grad_sign = maximize ? -1.0F : 1.0F,
                          .step = static_cast<double>(step_number),
                          .wide_counts = steps.size() > 0 && steps[0].type() == Type::kFloat64,
                          .lr_factor = scalar_of(lr_factor),
                          .grad_factor = scalar_of(grad_factor),
                          .skip = scalar_of(skip),
                          .trust_masters = trust_masters,
                          .seed = seed};
  const std::vector<Slot> slots = gather_slots(rule, {&params, &grads, &first, &second, &peak, &masters}, steps);
  check_counts(settings, slots);
  if (!dry_run) step_slots(context, settings, slots);
}

void add_squares(const Context& context, const Tensors& grads, const Tensor& sums) {
  sums.has_type(Type::kFloat64).has_shape({kSumCount}).is_contiguous();
  add_gradient_squares(context, gather_gradients(grads), sums.data<double>());
}

void lamb(const Context& context, const Tensor& param, const Tensor& grad, const Tensor& first, const Tensor& second,
          const Tensor& master, const Tensor& sums, const Tensor& ratio, int64_t step_number, double lr, double beta1,
          double beta2, double eps, bool eps_inside_sqrt, double weight_decay, bool bias_correction, double grad_factor,
          double min_ratio, double max_ratio) {
  require(step_number >= 1, "step must be 1 or more, but is ", step_number);
  require(min_ratio <= max_ratio, "min_ratio must not be above max_ratio, but they are ", min_ratio, " and ",
          max_ratio);
  // The second pass reads it back, and would divide by eps alone.
  require(second.type() != Type::kFloat16, "second must not be float16, in which squared gradients underflow\n",
          "  fix: keep the weights and their moments in float32 or bfloat16");
  sums.has_type(Type::kFloat64).has_shape({2, kSumCount}).is_contiguous();
  const auto bias = [&](double beta) {
    return bias_correction ? 1 - std::pow(beta, static_cast<double>(step_number)) : 1;
  };
  const Lamb settings{.beta1 = beta_of("beta1", beta1, false),
                      .beta2 = beta_of("beta2", beta2, false),
                      .eps_inside = eps_inside_sqrt ? non_negative("eps", eps) : 0,
                      .eps_outside = eps_inside_sqrt ? 0 : non_negative("eps", eps),
                      .decay = non_negative("weight_decay", weight_decay),
                      .grad_factor = static_cast<float>(grad_factor),
                      .step_size = static_cast<float>(non_negative("lr", lr) * std::sqrt(bias(beta2)) / bias(beta1)),
                      .min_ratio = static_cast<float>(min_ratio),
                      .max_ratio = static_cast<float>(max_ratio)};
  step_lamb(context, settings, slot_of({param, grad, first, second, Tensor(), master}, param), sums.data<double>(),
            scalar_of(ratio));
}

}  // namespace
}  // namespace opsmith::optimizer

#ifdef OPSMITH_BACKEND_CUDA
#define OPSMITH_CPU_FUNCTIONS
#else
#define OPSMITH_CPU_FUNCTIONS                                                                 \
  opsmith::function<opsmith::optimizer::raise_counter>("raise_counter", "(Tensor! counter)"), \
      opsmith::function<opsmith::optimizer::await_counter>("await_counter",                   \
                                                           "(Tensor counter, int least, float seconds) -> bool")
#endif

OPSMITH_OP(
    opsmith::function<opsmith::optimizer::step>(
        "step",
        "(str rule, Tensor![] params, Tensor[] grads, Tensor![] first, Tensor![] second, Tensor![] peak, "
        "Tensor!?[] masters, bool trust_masters, Tensor![] steps, int step, float lr, float beta1, float beta2, "
        "float eps, float weight_decay, float lr_decay, bool bias_correction, bool maximize, Tensor? lr_factor, "
        "Tensor? grad_factor, Tensor? skip, int seed, bool dry_run)"),
    opsmith::function<opsmith::optimizer::add_squares>("add_squares", "(Tensor[] grads, Tensor! sums)"),
    opsmith::function<opsmith::optimizer::lamb>(
        "lamb",
        "(Tensor! param, Tensor grad, Tensor! first, Tensor! second, Tensor!? master, Tensor! sums, Tensor! ratio, "
        "int step, float lr, float beta1, float beta2, float eps, bool eps_inside_sqrt, float weight_decay, "
        "bool bias_correction, float grad_factor, float min_ratio, float max_ratio)"),
    OPSMITH_CPU_FUNCTIONS)
