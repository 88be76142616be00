// Where transformers computes in float32, so does this: a position multiplies a frequency's rounding error.
#include "model/rope_scaling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "model/messages.hpp"

namespace opsmith::model {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kPartialFactor = "partial_rotary_factor";
constexpr const char* kOriginalLength = "original_max_position_embeddings";

// base^(2i / head_size), the inverses of the plain frequencies.
std::vector<float> powers_of(double base, int64_t head_size) {
  std::vector<float> powers;
  for (int64_t index = 0; index < head_size; index += 2) {
    const float exponent = static_cast<float>(index) / static_cast<float>(head_size);
    powers.push_back(static_cast<float>(std::pow(double{static_cast<float>(base)}, double{exponent})));
  }
  return powers;
}

std::vector<float> inverses(std::vector<float> values) {
  for (float& value : values) value = 1 / value;
  return values;
}

int64_t stretched(int64_t length, double factor) {
  return static_cast<int64_t>(std::min(static_cast<double>(length) * std::max(factor, 1.0), 1.0 * Settings::kMaxCount));
}

struct ScaledRope {
  Rope rope;
  int64_t max_length = 0;
};

// Each member function is one scaling.
struct Scalings {
  const Settings& parameters;
  int64_t head_size;  // as far as it is rotated
  int64_t max_positions;
  int64_t original_length;  // that the model was first trained on
  double base;

  std::vector<float> plain() const { return inverses(powers_of(base, head_size)); }

  double factor_or_ratio() const {
    return parameters.positive("factor", static_cast<double>(max_positions) / static_cast<double>(original_length));
  }

  ScaledRope unscaled() const { return {{plain(), 1}, max_positions}; }

  // Position interpolation: every frequency is divided by the factor.
  ScaledRope linear() const {
    const double factor = parameters.positive("factor");
    std::vector<float> frequencies = plain();
    for (float& frequency : frequencies) frequency /= static_cast<float>(factor);
    return {{std::move(frequencies), 1}, stretched(max_positions, factor)};
  }

  // Dynamic NTK: past max_positions, the base grows with the length.
  ScaledRope dynamic() const {
    const double factor = parameters.positive("factor");
    if (head_size <= 2) parameters.refuse("rope_type", "that needs heads of more than 2 values");
    const auto at_length = [factor, theta = base, size = head_size, limit = max_positions](int64_t length) {
      const float excess = static_cast<float>(factor) * static_cast<float>(length) / static_cast<float>(limit) -
                           static_cast<float>(factor - 1);
      const float growth = std::pow(excess, static_cast<float>(size) / static_cast<float>(size - 2));
      return inverses(powers_of(static_cast<float>(theta) * growth, size));
    };
    return {{plain(), 1, max_positions + 1, at_length}, stretched(max_positions, factor)};
  }

  // YaRN: a pair that turns more than beta_fast times in the original length keeps its frequency, one that turns less
  // than beta_slow times is interpolated, and those between are blended by their index.
  ScaledRope yarn() const {
    const double factor = factor_or_ratio();
    const auto pair_that_turns = [&](const char* key, double otherwise) {
      const double turns = parameters.number(key, 0) > 0 ? parameters.number(key) : otherwise;
      return static_cast<double>(head_size) * std::log(static_cast<double>(original_length) / (turns * kTurn)) /
             (2 * std::log(base));
    };
    const bool truncates = parameters.flag("truncate", true);
    const double fast = pair_that_turns("beta_fast", 32);
    const double slow = pair_that_turns("beta_slow", 1);
    const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
    const double high = std::min(truncates ? std::ceil(slow) : slow, static_cast<double>(head_size - 1));
    const auto span = static_cast<float>(high == low ? 0.001 : high - low);

    std::vector<float> frequencies;
    for (const float power : powers_of(base, head_size)) {
      const auto pair = static_cast<float>(frequencies.size());
      const float kept = 1 - std::clamp((pair - static_cast<float>(low)) / span, 0.0F, 1.0F);
      frequencies.push_back(1 / (static_cast<float>(factor) * power) * (1 - kept) + 1 / power * kept);
    }

    const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
    const double own = parameters.number("mscale", 0);
    const double of_all = parameters.number("mscale_all_dim", 0);
    const double amplitude = own > 0 && of_all > 0 ? gain(own) / gain(of_all) : gain(1);
    return {{std::move(frequencies), parameters.number("attention_factor", amplitude)},
            std::max(max_positions, stretched(original_length, factor))};
  }

  // As YaRN, but blended by the number of turns, and with no amplitude.
  ScaledRope llama3() const {
    const auto factor = static_cast<float>(parameters.positive("factor"));
    const double low = parameters.positive("low_freq_factor");
    const double high = parameters.positive("high_freq_factor");
    const auto length = static_cast<double>(original_length);
    std::vector<float> frequencies = plain();
    for (float& frequency : frequencies) {
      const float wavelength = 1 / frequency * static_cast<float>(kTurn);
      if (wavelength > static_cast<float>(length / low)) {
        frequency /= factor;
      } else if (wavelength >= static_cast<float>(length / high)) {
        const float turns = 1 / wavelength * static_cast<float>(length);
        const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
        frequency = (1 - kept) * frequency / factor + kept * frequency;
      }
    }
    return {{std::move(frequencies), 1}, max_positions};
  }

  // LongRoPE: a divisor for each pair, from one list up to the original length and from another past it.
  ScaledRope longrope() const {
    const auto divided = [&](const char* key) {
      const std::vector<double> divisors = parameters.positives(key, head_size / 2);
      std::vector<float> powers = powers_of(base, head_size);
      for (size_t pair = 0; pair < powers.size(); ++pair) powers[pair] *= static_cast<float>(divisors[pair]);
      return inverses(std::move(powers));
    };
    const double factor = factor_or_ratio();
    const double amplitude =
        factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(original_length)));
    return {{divided("short_factor"), parameters.number("attention_factor", amplitude), original_length + 1,
             [frequencies = divided("long_factor")](int64_t /*length*/) { return frequencies; }},
            max_positions};
  }
};

Settings rope_parameters_in(const Settings& config) {
  Settings parameters = config.object_or_empty(config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling");
  // Versions of transformers differ in which of the two they follow.
  for (const auto& [name, value] : config["rope_parameters"].items()) {
    if (name == "rope_theta" && value != (parameters.has(name) ? parameters[name] : config[name])) {
      config.refuse("rope_parameters", "\"rope_scaling\" replaces it, with another rope_theta\n  fix: merge the two");
    }
  }
  return parameters;
}

// Those of full attention, and of sliding attention. transformers 4's rope_scaling is for the first.
std::pair<Settings, Settings> global_and_local_parameters_in(const Settings& config) {
  const Settings both = config.object_or_empty("rope_parameters");
  for (const auto& [name, value] : both.all().items()) {
    if (name != "full_attention" && name != "sliding_attention") both.refuse(name, "that is no type of layer");
  }
  const bool is_scaled = !config["rope_scaling"].empty();
  if (is_scaled && !both.all().empty())
    config.refuse("rope_scaling", "\"rope_parameters\" is there too\n  fix: merge the two");
  return {is_scaled ? config.object("rope_scaling") : both.object_or_empty("full_attention"),
          both.object_or_empty("sliding_attention")};
}

void require_known(const Settings& parameters, const Family& family) {
  constexpr auto kKnown =
      std::to_array<std::string_view>({"rope_type", "type", "rope_theta", "factor", kOriginalLength, "attention_factor",
                                       "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned",
                                       "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"});
  for (const auto& [name, value] : parameters.all().items()) {
    const bool is_harmless = value.is_null() || (name == kPartialFactor && (value == 1 || family.partial_rope));
    if (!is_harmless && std::ranges::find(kKnown, name) == kKnown.end()) {
      parameters.refuse(name, "opsmith does not implement that");
    }
  }
}

// How many elements of a head are rotated.
int64_t rotated_size(const Settings& settings, int64_t head_size) {
  const double factor = settings.positive(kPartialFactor, 1);
  const auto size = static_cast<int64_t>(static_cast<double>(head_size) * std::min(factor, 1.0));
  if (factor == 1 && size % 2 != 0) throw Error("RoPE needs an even head size, but it is " + std::to_string(size));
  if (factor > 1 || size == 0 || size % 2 != 0) {
    settings.refuse(kPartialFactor, "must leave an even number of a head's " + std::to_string(head_size) + " values");
  }
  return size;
}

// `base_key` is the config's key for the base, which counts unless the parameters have their own.
ScaledRope read_rope(const Settings& config, const Family& family, Settings parameters, const char* base_key,
                     int64_t head_size, int64_t max_positions) {
  constexpr auto kScalings = std::to_array<std::pair<std::string_view, ScaledRope (Scalings::*)() const>>({
      {"default", &Scalings::unscaled},
      {"linear", &Scalings::linear},
      {"dynamic", &Scalings::dynamic},
      {"yarn", &Scalings::yarn},
      {"llama3", &Scalings::llama3},
      {"longrope", &Scalings::longrope},
  });
  require_known(parameters, family);
  parameters.assume("rope_type", parameters.has("type") ? parameters["type"] : "default");
  if (std::ranges::count(family.longrope_aliases, parameters.text("rope_type")) > 0) {
    parameters.replace("rope_type", "longrope");
  }
  const Scalings scalings{parameters, rotated_size(parameters.has(kPartialFactor) ? parameters : config, head_size),
                          max_positions,
                          config.count(kOriginalLength, parameters.count(kOriginalLength, max_positions)),
                          parameters.has("rope_theta") ? parameters.positive("rope_theta") : config.positive(base_key)};
  for (const auto& [name, compute] : kScalings) {
    if (name != parameters.text("rope_type")) continue;
    ScaledRope scaled = (scalings.*compute)();
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!is_finite(static_cast<float>(scaled.rope.amplitude())) ||
        !std::ranges::all_of(scaled.rope.frequencies(1), is_finite) ||
        !std::ranges::all_of(scaled.rope.frequencies(scaled.max_length), is_finite)) {
      throw Error("RoPE is not finite with the base " + shown(scalings.base) + " and " + shown(parameters.all()));
    }
    return scaled;
  }
  parameters.refuse("rope_type", "must be default, linear, dynamic, yarn, llama3 or longrope");
}

}  // namespace

Ropes read_ropes(const Settings& config, const Family& family, int64_t head_size, int64_t max_positions) {
  const auto read = [&](const Settings& parameters, const char* base_key) {
    return read_rope(config, family, parameters, base_key, head_size, max_positions);
  };
  if (!family.local_rope) {
    ScaledRope only = read(rope_parameters_in(config), "rope_theta");
    return {std::move(only.rope), std::nullopt, only.max_length};
  }
  const auto [of_global, of_local] = global_and_local_parameters_in(config);
  ScaledRope global = read(of_global, "rope_theta");
  ScaledRope local = read(of_local, "rope_local_base_freq");
  const int64_t max_length = std::min(global.max_length, local.max_length);
  if (local.rope.steady_below() <= max_length) {
    of_local.refuse("rope_type", "in layers with a window opsmith has no RoPE that changes with the length");
  }
  return {std::move(global.rope), std::move(local.rope), max_length};
}

}  // namespace opsmith::model
