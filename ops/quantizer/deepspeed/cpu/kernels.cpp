// Each stage is a loop of vectors over a stretch. A group longer than one stretch is read twice.
#include "deepspeed/cpu/kernels.hpp"

#include "deepspeed/cpu/stretches.hpp"

namespace opsmith::OPSMITH_ISA {
namespace {

using namespace deepspeed;
using stretches::kLongest;

void sum_parts(const Parts& parts, const Coding& coding, int64_t begin, int length, float* values) {
  stretches::for_each(begin, begin + length, parts.groups.length, [&](int64_t first, int count, int64_t group) {
    float* __restrict sums = values + (first - begin);
    memset(sums, 0, sizeof(float) * static_cast<size_t>(count));
    float offset = 0;
    for (int part = 0; part < parts.count; ++part) {
      const Params params = coding.read(parts.params, part * parts.groups.count + group);
      stretches::for_each_code(parts.codes + coding.bytes_for(part * parts.groups.values() + first), count, coding.bits,
                               coding.half_levels(),
                               [=](auto at, auto code) { at.store(sums, fmaf(code, params.step, at.load(sums))); });
      offset += params.offset;
    }
    if (!coding.asymmetric) return;
    for_each_lane(0, count, [=](auto at) { at.store(sums, at.load(sums) + offset); });
  });
}

void sum_parts_in_float16(const Parts& parts, const Coding& coding, int64_t begin, int length, float* values) {
  memset(values, 0, sizeof(float) * static_cast<size_t>(length));
  for (int part = 0; part < parts.count; ++part) {
    const int64_t start = part * parts.groups.values() + begin;
    stretches::for_each(start, start + length, parts.groups.length, [&](int64_t first, int count, int64_t group) {
      const Params params = coding.read(parts.params, group);
      float* __restrict sums = values + (first - start);
      stretches::for_each_code(
          parts.codes + coding.bytes_for(first), count, coding.bits, coding.half_levels(),
          [=](auto at, auto code) { at.store(sums, add_in_float16(at.load(sums), params.decode(code))); });
    });
  }
}

void pack(const Coder coder, int bits, const float* __restrict values, int count, uint8_t* __restrict codes) {
  const auto code = [&](auto at, int half_levels) {
    return as_unsigned(to_integer(coder.code_of(at.load(values), half_levels)));
  };
  if (bits == 8) return for_each_lane(0, count, [&](auto at) { at.store(codes, code(at, 128)); });
  alignas(64) uint32_t unpacked[kLongest];
  for_each_lane(0, count, [&](auto at) { at.store(unpacked, code(at, 8) & 15U); });
  pack_nibbles<Nibbles::kHighFirst>(unpacked, count / 2, codes);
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
    for_each_lane(0, count, [&](auto at) { at.store(values_, at.load(values_) + at.load(errors_)); });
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
    for_each_lane(0, count, [&](auto at) {
      at.store(decoded, coder.params.decode(coder.code_of(at.load(values_), half_levels)));
    });
    if (job_.in_float16) stretches::round_to_float16(decoded, count);
    for_each_lane(0, count, [&](auto at) {
      at.store(errors_, next_error(at.load(errors_), beta, at.load(values_), at.load(decoded)));
    });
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
    stretches::for_each_code(codes, count, coding.bits, 0,
                             [=](auto at, auto code) { at.store(values, decode_unsigned(code, scale, minimum)); });
    return;
  }
  const Params params = coding.read(job.params, group);
  const auto decode = [&](auto value_of) {
    stretches::for_each_code(codes, count, coding.bits, coding.half_levels(),
                             [=](auto at, auto code) { at.store(values, value_of(code)); });
  };
  if (coding.asymmetric) return decode([params](auto code) { return params.decode(code); });
  // The same result, and far quicker on a processor that cannot fuse.
  decode([params](auto code) { return code * params.step; });
}

void round_stretch(const RoundJob& job, const Levels levels, int64_t group, int64_t first, int count,
                   float* __restrict values) {
  if (!job.seed.stochastic()) {
    for_each_lane(0, count, [&](auto at) { at.store(values, levels.nearest(at.load(values))); });
    return;
  }
  const RandomKey key = job.seed.key().with(static_cast<uint64_t>(group)).around(first);
  for_each_lane(0, count, [&](auto at) {
    at.store(values, levels.drawn(at.load(values), key.draw(static_cast<uint32_t>(first) + at.index())));
  });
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
