// Plain loops, which the compiler vectorises. A group longer than one stretch is read twice.
#include "deepspeed/cpu/kernels.hpp"

#include "deepspeed/cpu/stretches.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using namespace deepspeed;
using stretches::kLongest;

void sum_parts(const Parts& parts, const Coding& coding, int64_t begin, int length, float* values) {
  stretches::for_each(begin, begin + length, parts.groups.length, [&](int64_t first, int count, int64_t group) {
    float* __restrict sums = values + (first - begin);
    for (int at = 0; at < count; ++at) sums[at] = 0;
    float offset = 0;
    for (int part = 0; part < parts.count; ++part) {
      const Params params = coding.read(parts.params, part * parts.groups.count + group);
      stretches::for_each_code(parts.codes + coding.bytes_for(part * parts.groups.values() + first), count, coding.bits,
                               coding.half_levels(),
                               [=](int at, float code) { sums[at] = fmaf(code, params.step, sums[at]); });
      offset += params.offset;
    }
    if (!coding.asymmetric) return;
    for (int at = 0; at < count; ++at) sums[at] += offset;
  });
}

void sum_parts_in_float16(const Parts& parts, const Coding& coding, int64_t begin, int length, float* values) {
  alignas(64) float decoded[kLongest];
  for (int at = 0; at < length; ++at) values[at] = 0;
  for (int part = 0; part < parts.count; ++part) {
    const int64_t start = part * parts.groups.values() + begin;
    stretches::for_each(start, start + length, parts.groups.length, [&](int64_t first, int count, int64_t group) {
      const Params params = coding.read(parts.params, group);
      float* __restrict to = decoded + (first - start);
      stretches::for_each_code(parts.codes + coding.bytes_for(first), count, coding.bits, coding.half_levels(),
                               [=](int at, float code) { to[at] = params.decode(code); });
    });
    stretches::round_to_float16(decoded, length);
    for (int at = 0; at < length; ++at) values[at] += decoded[at];
    stretches::round_to_float16(values, length);
  }
}

void pack(const Coder coder, int bits, const float* __restrict values, int count, uint8_t* __restrict codes) {
  const auto code = [&](int at, int half_levels) { return static_cast<int>(coder.code_of(values[at], half_levels)); };
  if (bits == 8) {
    for (int at = 0; at < count; ++at) codes[at] = static_cast<uint8_t>(code(at, 128));
  } else {
    for (int at = 0; at < count / 2; ++at)
      codes[at] = static_cast<uint8_t>(code(2 * at, 8) * 16 + (code(2 * at + 1, 8) & 15));
  }
}

class GroupEncoder {
 public:
  explicit GroupEncoder(const EncodeJob& job) : job_(job) {}

  void encode(int64_t group) {
    const int64_t length = job_.groups.length;
    const int64_t destination = job_.swizzle.destination(group);
    Range range;
    for (int64_t at = 0; at < length; at += kLongest) {
      const int count = stretches::length_of(at, length);
      read(group * length + at, destination * length + at, count);
      stretches::widen_range(range, values_, count);
    }
    const Coder coder(job_.coding, range);
    job_.coding.write(job_.params, destination, coder.params);
    for (int64_t at = 0; at < length; at += kLongest) {
      const int count = stretches::length_of(at, length);
      if (length > kLongest) read(group * length + at, destination * length + at, count);
      write(coder, destination * length + at, count);
    }
  }

 private:
  void read(int64_t from, int64_t to, int count) {
    if (job_.parts.count > 0) {
      (job_.in_float16 ? sum_parts_in_float16 : sum_parts)(job_.parts, job_.coding, from, count, values_);
    } else {
      stretches::read(job_.x + from, count, values_);
    }
    if (!job_.error) return;
    stretches::read(job_.error + to, count, errors_);
    for (int at = 0; at < count; ++at) values_[at] += errors_[at];
    if (job_.in_float16) stretches::round_to_float16(values_, count);
  }

  void write(const Coder coder, int64_t to, int count) {
    uint8_t* codes = job_.codes + job_.coding.bytes_for(to);
    if (!coder.is_finite()) {
      memset(codes, 0, static_cast<size_t>(job_.coding.bytes_for(count)));
      return;
    }
    pack(coder, job_.coding.bits, values_, count, codes);
    if (!job_.error) return;
    const float beta = job_.error_beta;
    const int half_levels = job_.coding.half_levels();
    alignas(64) float decoded[kLongest];
    for (int at = 0; at < count; ++at) decoded[at] = coder.params.decode(coder.code_of(values_[at], half_levels));
    if (job_.in_float16) stretches::round_to_float16(decoded, count);
    for (int at = 0; at < count; ++at) errors_[at] = next_error(errors_[at], beta, values_[at], decoded[at]);
    stretches::write(errors_, count, job_.error + to);
  }

  alignas(64) float values_[kLongest];
  alignas(64) float errors_[kLongest];
  const EncodeJob& job_;
};

void decode_stretch(const DecodeJob& job, int64_t first, int count, int64_t group, float* __restrict values) {
  const Coding coding = job.coding;
  const uint8_t* codes = job.codes + coding.bytes_for(first);
  if (job.scales != nullptr) {
    const float scale = widen(job.scales[group]);
    const float minimum = widen(job.minima[group]);
    stretches::for_each_code(codes, count, coding.bits, 0, [=](int at, float code) { values[at] = code; });
    for (int at = 0; at < count; ++at) values[at] = decode_unsigned(values[at], scale, minimum);
    return;
  }
  const Params params = coding.read(job.params, group);
  const auto decode = [&](auto value_of) {
    stretches::for_each_code(codes, count, coding.bits, coding.half_levels(),
                             [=](int at, float code) { values[at] = value_of(code); });
  };
  if (coding.asymmetric) return decode([params](float code) { return params.decode(code); });
  // The same result, and far quicker on a processor that cannot fuse.
  decode([params](float code) { return code * params.step; });
}

void round_stretch(const RoundJob& job, const Levels levels, int64_t group, int64_t first, int count,
                   float* __restrict values) {
  if (!job.seed.stochastic()) {
    for (int at = 0; at < count; ++at) values[at] = levels.nearest(values[at]);
    return;
  }
  const RandomKey key = job.seed.key().with(static_cast<uint64_t>(group)).around(first);
  for (int at = 0; at < count; ++at)
    values[at] = levels.drawn(values[at], key.draw(static_cast<uint32_t>(first) + static_cast<uint32_t>(at)));
}

}  // namespace

void deepspeed_encode_groups(const EncodeJob& job, int64_t begin, int64_t end) {
  GroupEncoder encoder(job);
  for (int64_t group = begin; group < end; ++group) encoder.encode(group);
}

void deepspeed_decode_bytes(const DecodeJob& job, int64_t begin, int64_t end) {
  alignas(64) float values[kLongest];
  const int per_byte = 8 / job.coding.bits;
  stretches::for_each(begin * per_byte, end * per_byte, job.groups.length,
                      [&](int64_t first, int count, int64_t group) {
                        decode_stretch(job, first, count, group, values);
                        stretches::write(values, count, job.out + first);
                      });
}

void deepspeed_round_groups(const RoundJob& job, int64_t begin, int64_t end) {
  alignas(64) float values[kLongest];
  const int64_t length = job.groups.length;
  for (int64_t group = begin; group < end; ++group) {
    const Floats x = job.x + group * length;
    Range range;
    for (int64_t at = 0; at < length; at += kLongest) {
      stretches::read(x + at, stretches::length_of(at, length), values);
      stretches::widen_range(range, values, stretches::length_of(at, length));
    }
    const Levels levels(job.coding, job.seed.stochastic(), range);
    if (!levels.exist()) continue;
    for (int64_t at = 0; at < length; at += kLongest) {
      const int count = stretches::length_of(at, length);
      if (length > kLongest) stretches::read(x + at, count, values);
      round_stretch(job, levels, group, at, count, values);
      stretches::write(values, count, x + at);
    }
  }
}

}  // namespace opsmith::OPSMITH_ISA
