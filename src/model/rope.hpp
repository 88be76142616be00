// Rotary position embedding (RoPE): elements i and i + pairs of a query or key turn by the angle
// position * frequencies[i], and the sines and cosines are multiplied by the amplitude. Any further elements stay.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

namespace opsmith::model {

class Rope {
 public:
  using AtLength = std::function<std::vector<float>(int64_t length)>;

  // The same frequencies at every length.
  Rope(std::vector<float> frequencies, double amplitude) : steady_(std::move(frequencies)), amplitude_(amplitude) {}

  // From the length `steady_below` on, `beyond` gives the frequencies.
  Rope(std::vector<float> frequencies, double amplitude, int64_t steady_below, AtLength beyond)
      : steady_(std::move(frequencies)),
        amplitude_(amplitude),
        steady_below_(steady_below),
        beyond_(std::move(beyond)) {}

  double amplitude() const { return amplitude_; }

  int64_t pairs() const { return std::ssize(steady_); }

  // All lengths below this have the same frequencies.
  int64_t steady_below() const { return steady_below_; }

  // One for each pair. As in transformers with a cache, a token's are those at the length
  // max(its position + 1, the prompt's length).
  std::vector<float> frequencies(int64_t length) const {
    return beyond_ && length >= steady_below_ ? beyond_(length) : steady_;
  }

 private:
  std::vector<float> steady_;
  double amplitude_;
  int64_t steady_below_ = std::numeric_limits<int64_t>::max();
  AtLength beyond_;
};

}  // namespace opsmith::model
