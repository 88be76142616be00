// A piece of a weight takes one of four ways, and the threads share its reading and conversion:
//
//   CPU, floats      file -> its place
//   CPU, quantized   file -> staging -> encode -> its place
//   GPU, floats      file -> pinned staging -> its place
//   GPU, quantized   file -> pinned staging -> the GPU's scratch -> encode -> its place
//
// Codes that a checkpoint holds go as floats do, a whole matrix at a time. A GPU has two staging buffers, so that one
// is filled while the other is copied.
#include "engine/weights.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "engine/op_call.hpp"
#include "engine/share_out.hpp"
#include "model/cast.hpp"
#include "model/messages.hpp"
#include "runtime/call_error.hpp"
#include "runtime/device.hpp"

namespace opsmith::engine {
namespace {

constexpr int64_t kPieceBytes = int64_t{16} << 20;
constexpr int64_t kCpuStagingBytes = int64_t{1} << 20;
constexpr int64_t kBatchValues = int64_t{1} << 15;  // that a thread converts at once, within its cache
constexpr int64_t kTileRows = 32;                   // of the source, that a thread transposes at once

// Values [first, first + count) of the source, in the weight's type.
void read_values(const Weight& weight, int64_t first, int64_t count, std::byte* to) {
  const model::StoredTensor& source = *weight.source;
  const Type stored = *source.float_type();
  const auto read = [&](int64_t start, int64_t values, std::byte* place) {
    source.file->read(source.offset + start * size_of(stored), values * size_of(stored), place);
  };
  if (stored == weight.type && !weight.quantization) return read(first, count, to);

  std::vector<std::byte> batch(std::min(count, kBatchValues) * size_of(stored));
  for (int64_t done = 0; done < count; done += kBatchValues) {
    const int64_t values = std::min(count - done, kBatchValues);
    read(first + done, values, batch.data());
    if (model::cast(batch.data(), stored, to + done * size_of(weight.type), weight.type, values)) continue;
    runtime::refuse(printable(to_utf8(source.file->path())) + ": " + model::shown(source.name) +
                    " holds NaN, infinity or a value that is too large for " +
                    (weight.quantization ? weight.quantization->format : name_of(weight.type)));
  }
}

// Columns [first, first + count) of the whole row-major matrix at `to`. They are rows of the source.
template <class Element>
void read_columns(const Weight& weight, int64_t first, int64_t count, Element* to) {
  const int64_t rows = weight.rows();
  const int64_t columns = weight.columns();
  std::vector<Element> tile(std::min(count, kTileRows) * rows);
  std::array<std::array<Element, kTileRows>, kTileRows> square{};
  for (int64_t start = first; start < first + count; start += kTileRows) {
    const int64_t width = std::min(first + count - start, kTileRows);
    read_values(weight, start * rows, width * rows, reinterpret_cast<std::byte*>(tile.data()));
    // Through a small square, since the tile's rows often lie in one set of the cache.
    for (int64_t top = 0; top < rows; top += kTileRows) {
      const int64_t height = std::min(rows - top, kTileRows);
      for (int64_t index = 0; index < width; ++index)
        std::copy_n(&tile[index * rows + top], height, square[index].data());
      for (int64_t row = 0; row < height; ++row) {
        for (int64_t index = 0; index < width; ++index) to[(top + row) * columns + start + index] = square[index][row];
      }
    }
  }
}

// Rows [first, first + count), row-major. A transposed weight is read whole.
void read_rows(const Weight& weight, int64_t first, int64_t count, std::byte* to, const runtime::Threads& threads) {
  const int64_t columns = weight.columns();
  if (!weight.is_transposed) {
    return share_out(threads, count * columns, kBatchValues, [&](int64_t begin, int64_t end) {
      read_values(weight, first * columns + begin, end - begin, to + begin * size_of(weight.type));
    });
  }
  share_out(threads, columns, kTileRows, [&](int64_t begin, int64_t end) {
    if (weight.type == Type::kFloat32) return read_columns(weight, begin, end - begin, reinterpret_cast<uint32_t*>(to));
    read_columns(weight, begin, end - begin, reinterpret_cast<uint16_t*>(to));
  });
}

std::string encoder_of(const Weight& weight) {
  return std::string_view(weight.quantization->format).starts_with("int") ? "quantizer" : "fp_quantizer";
}

class WeightLoader {
 public:
  WeightLoader(OpsmithDevice device, runtime::Allocator& allocator, const runtime::Resources& resources,
               const LoadProgress& progress)
      : on_cpu_(device.type == OPSMITH_DEVICE_CPU),
        allocator_(allocator),
        resources_(resources),
        progress_(progress),
        stream_(device, resources.stream) {}

  WeightLoader(const WeightLoader&) = delete;
  WeightLoader& operator=(const WeightLoader&) = delete;

  // After a failure, queued work may still use the buffers.
  ~WeightLoader() {
    try {
      stream_.wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed runs nothing more
    }
  }

  runtime::Buffer load(std::vector<Weight>& weights, const OpProvider& provide) {
    std::set<std::shared_ptr<InputFile>> files;
    for (const Weight& weight : weights) {
      total_ += static_cast<int64_t>(weight.source->bytes);
      files.insert(weight.source->file);
      if (!weight.quantization || weight.given || encoders_.contains(encoder_of(weight))) continue;
      encoders_[encoder_of(weight)] = provide(encoder_of(weight));
    }
    advance(0);

    allocate(weights);
    for (const Weight& weight : weights) weight.given ? fill_given(weight) : fill(weight);
    stream_.wait();

    for (const std::shared_ptr<InputFile>& file : files) {
      if (file->has_changed()) runtime::refuse(printable(to_utf8(file->path())) + " was changed while it was loaded");
    }
    return memory_;
  }

 private:
  struct Staging {
    runtime::Buffer buffer;
    runtime::Event copied;
  };

  void advance(int64_t bytes) {
    done_ += bytes;
    if (progress_) progress_(done_, total_);
  }

  int64_t piece_rows(const Weight& weight) const {
    const int64_t bytes = on_cpu_ && weight.quantization ? kCpuStagingBytes : kPieceBytes;
    if (weight.is_transposed) return weight.rows();
    return std::clamp<int64_t>(bytes / (weight.columns() * size_of(weight.type)), 1, weight.rows());
  }

  size_t piece_bytes(const Weight& weight) const {
    if (weight.given) return weight.scale_bytes() + weight.bytes();
    return piece_rows(weight) * weight.columns() * size_of(weight.type);
  }

  // Linux would promise the memory, and kill the process as it is filled.
  void require_room(size_t bytes) const {
    const size_t available = allocator_.available();
    if (bytes <= available) return;
    throw runtime::CallError(OPSMITH_OUT_OF_MEMORY,
                             "out of memory: the weights need " + std::to_string((bytes >> 20) + 1) + " MiB, but " +
                                 runtime::device_name(stream_.device()) + " has " + std::to_string(available >> 20) +
                                 " MiB free\n  fix: store them in fewer bits, with dtype=\"float16\", weights=\"int8\" "
                                 "or weights=\"int4\"");
  }

  // One buffer holds them all: a GPU rounds each allocation up to 2 MiB, and a model that is too large fails at once.
  void allocate(std::vector<Weight>& weights) {
    std::vector<std::pair<std::byte**, size_t>> offsets;
    size_t size = 0;
    const auto add = [&](std::span<Weight> stack, std::byte* Weight::* address, size_t bytes) {
      for (Weight& weight : stack) offsets.emplace_back(&(weight.*address), std::exchange(size, size + bytes));
      size = (size + runtime::kBufferAlignment - 1) / runtime::kBufferAlignment * runtime::kBufferAlignment;
    };
    size_t staged = 0;
    size_t encoded = 0;
    for (auto first = weights.begin(), end = first; first != weights.end(); first = end) {
      end = std::find_if_not(first + 1, weights.end(), std::mem_fn(&Weight::is_stacked));
      add({first, end}, &Weight::data, first->bytes());
      staged = std::max(staged, piece_bytes(*first));
      if (!first->quantization) continue;
      add({first, end}, &Weight::scales, first->scale_bytes());
      if (!first->given) encoded = std::max(encoded, piece_bytes(*first));
    }
    require_room(size);
    memory_ = allocator_.allocate(size);
    for (const auto& [address, offset] : offsets) *address = memory_.get() + offset;
    if (on_cpu_) return;
    for (Staging& staging : staging_) staging.buffer = allocator_.allocate_host(staged);
    if (encoded != 0) scratch_ = allocator_.allocate(encoded);
  }

  void fill(const Weight& weight) {
    const bool is_quantized = weight.quantization.has_value();
    if (on_cpu_) scratch_ = is_quantized ? allocator_.allocate(piece_bytes(weight)) : nullptr;
    for (int64_t first = 0; first < weight.rows(); first += piece_rows(weight)) {
      const int64_t rows = std::min(piece_rows(weight), weight.rows() - first);
      bring(weight, first, rows, is_quantized ? scratch_.get() : weight.data + first * weight.row_bytes());
      if (is_quantized) encode(weight, first, rows);
      advance(rows * weight.columns() * size_of(*weight.source->float_type()));
    }
  }

  void fill_given(const Weight& weight) {
    if (on_cpu_) {
      weight.given->read(weight.data, weight.scales);
    } else {
      Staging& staging = next_staging();
      std::byte* codes = staging.buffer.get() + weight.scale_bytes();
      weight.given->read(codes, staging.buffer.get());
      stream_.copy(weight.data, codes, weight.bytes());
      if (weight.quantization) stream_.copy(weight.scales, staging.buffer.get(), weight.scale_bytes());
      staging.copied = stream_.record();
    }
    advance(static_cast<int64_t>(weight.source->bytes));
  }

  // Waits until it is free.
  Staging& next_staging() {
    std::swap(staging_[0], staging_[1]);
    staging_[0].copied.wait();
    return staging_[0];
  }

  // `to` is on the device.
  void bring(const Weight& weight, int64_t first, int64_t rows, std::byte* to) {
    if (on_cpu_) return read_rows(weight, first, rows, to, resources_.threads);
    Staging& staging = next_staging();
    read_rows(weight, first, rows, staging.buffer.get(), resources_.threads);
    stream_.copy(to, staging.buffer.get(), rows * weight.columns() * size_of(weight.type));
    staging.copied = stream_.record();
  }

  // Both quantizers have one signature: (format, x, group_size, codes, scales, an optional tensor, seed).
  void encode(const Weight& weight, int64_t first, int64_t rows) {
    constexpr int64_t kRoundToNearest = -1;
    const OpCaller op(*encoders_.at(encoder_of(weight)), resources_);
    op.call("encode", weight.quantization->format,
            OpCaller::view(scratch_.get(), weight.type, {rows, weight.columns()}), weight.quantization->group_size,
            OpCaller::view(weight.data + first * weight.row_bytes(), Type::kUint8, {rows, weight.row_bytes()}),
            OpCaller::view(weight.scales + first * weight.groups() * sizeof(float), Type::kFloat32,
                           {rows, weight.groups()}),
            std::nullopt, kRoundToNearest);
  }

  bool on_cpu_;
  runtime::Allocator& allocator_;
  const runtime::Resources& resources_;
  const LoadProgress& progress_;
  runtime::Stream stream_;
  std::map<std::string, std::shared_ptr<const runtime::OpLibrary>> encoders_;
  runtime::Buffer memory_;
  std::array<Staging, 2> staging_;
  runtime::Buffer scratch_;  // the floats that are being quantized
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace

runtime::Buffer load_weights(std::vector<Weight>& weights, OpsmithDevice device, const OpProvider& provide,
                             runtime::Allocator& allocator, const runtime::Resources& resources,
                             const LoadProgress& progress) {
  return WeightLoader(device, allocator, resources, progress).load(weights, provide);
}

}  // namespace opsmith::engine
