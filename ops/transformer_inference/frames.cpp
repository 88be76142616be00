#include "frames.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "code_sum.hpp"
#include "sampler.hpp"
#include "steps.hpp"

namespace opsmith::inference {
namespace {

// The predictor's first step takes the hidden state and code 0.
constexpr int64_t kFirstQueries = 2;

// Row-major memory, as an argument for another of the op's functions.
class View {
 public:
  View(const Context& context, void* data, Type type, std::initializer_list<int64_t> shape) {
    const auto axes = static_cast<int32_t>(shape.size());
    std::ranges::copy(shape, shape_.begin());
    for (int64_t axis = axes - 1, stride = 1; axis >= 0; stride *= shape_[axis--]) strides_[axis] = stride;
    const auto id = static_cast<int32_t>(type);
    const OpsmithType element = {static_cast<uint8_t>(id >> 8), static_cast<uint8_t>(id), 1};
    raw_ = {data, context.device(), axes, element, shape_.data(), strides_.data(), 0};
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() = default;

  Tensor named(const Tensor::Name& name) const { return {&raw_, name}; }

 private:
  std::array<int64_t, 6> shape_{};
  std::array<int64_t, 6> strides_{};
  OpsmithTensor raw_{};
};

// Offsets into a frame's workspace, in floats. What the steps and the heads need for themselves comes first.
struct FrameLayout {
  FrameLayout(const Context& context, const Codebooks& model, int64_t sequences) {
    const Stack& predictor = model.predictor->on(context);
    const int64_t tokens = kFirstQueries * sequences;
    int64_t shared =
        std::max(workspace_size(context, *model.talker, sequences), workspace_size(context, *model.predictor, tokens));
    for (const Linear& head : model.heads) shared = std::max(shared, backend_workspace(Matrices::only(head), tokens));
    if (model.projection.rows > 0)
      shared = std::max(shared, backend_workspace(Matrices::only(model.projection), tokens));
    add(shared);
    embedded = add(tokens * model.tables[0].columns);
    projected = add(tokens * predictor.width());
    hidden = add(tokens * predictor.width());
    last_hidden = add(sequences * predictor.width());
    logits = add(sequences * std::max(model.heads[0].rows, model.heads[1].rows));
    positions = add(2 * tokens);
    cache = add(predictor.layers() * 2 * sequences * predictor.heads().key_width() * std::ssize(model.tables));
  }

  int64_t embedded, projected, hidden, last_hidden, logits, positions;
  int64_t cache;  // the predictor's, with a position for each codebook
  int64_t size = 0;

 private:
  int64_t add(int64_t floats) {
    constexpr int64_t kAlignment = 32;
    return std::exchange(size, size + ceil_div(floats, kAlignment) * kAlignment);
  }
};

// Queues the parts of one frame.
class Frame {
 public:
  // `type` is the model's. Row k - 1 of `codes` receives code k.
  Frame(const Context& context, const Codebooks& model, Type type, const Tensor& first, const Tensor& codes,
        const Tensor& workspace)
      : context_(context),
        model_(model),
        predictor_(model.predictor->on(context)),
        type_(type),
        sequences_(first.count()),
        first_(first.data<int64_t>()),
        codes_(codes.data<int64_t>()),
        workspace_(workspace),
        layout_(context, model, sequences_) {
    workspace.has_type(Type::kFloat32).is_contiguous();
    require(workspace.count() >= layout_.size, "workspace must hold ", layout_.size, " floats, but holds ",
            workspace.count());
  }

  // Picks code `codebook`, from 1 on.
  void predict(int64_t codebook, Floats talker_hidden, const Part<Sampling>& sampler, const Tensor& noise) const {
    const int64_t queries = codebook == 1 ? kFirstQueries : 1;
    const int64_t past = codebook + 1 - queries;
    const bool projects = model_.projection.rows > 0;
    CodeSum input = sum_of(codebook - 1, 1, {at(layout_.embedded), projects ? Type::kFloat32 : type_});
    input.queries = queries;
    input.query = queries - 1;
    input.positions = reinterpret_cast<int64_t*>(at(layout_.positions));
    input.position = codebook;
    run(context_, input);
    if (codebook == 1) {
      input.count = 0;
      input.added = talker_hidden;
      input.query = input.position = 0;
      run(context_, input);
    }
    const Floats x = projects ? Floats{at(layout_.projected), type_} : input.out;
    if (projects) multiply(model_.projection, input.out, sequences_ * queries, x);

    const Heads& heads = predictor_.heads();
    const View inputs(context_, x.data, x.type, {sequences_, queries, predictor_.width()});
    const View positions(context_, input.positions, Type::kInt64, {sequences_, queries});
    const View frequencies(context_, model_.frequencies[1], Type::kFloat32, {heads.size / 2});
    const View cache(context_, at(layout_.cache), type_,
                     {predictor_.layers(), 2, sequences_, heads.keys, std::ssize(model_.tables), heads.size});
    const View out(context_, at(layout_.hidden), Type::kFloat32, {sequences_, queries, predictor_.width()});
    rotary_step(context_, *model_.predictor, inputs.named({"x"}), positions.named({"positions"}),
                frequencies.named({"frequencies"}), model_.amplitudes[1], cache.named({"cache"}), past, {}, workspace_,
                out.named({"out"}), {});
    pick(codebook, last_hidden(queries), sampler, noise, false);
  }

  int64_t talk(Floats added, const Tensor& positions, const Tensor& cache, int64_t past, const Tensor& mask,
               const Tensor& out, const Tensor& block_inputs) const {
    CodeSum input = sum_of(0, std::ssize(model_.tables), {at(layout_.embedded), type_});
    input.added = added;
    run(context_, input);
    const View x(context_, input.out.data, type_, {sequences_, 1, input.width});
    const View frequencies(context_, model_.frequencies[0], Type::kFloat32,
                           {model_.talker->on(context_).heads().size / 2});
    return rotary_step(context_, *model_.talker, x.named({"hidden"}), positions, frequencies.named({"frequencies"}),
                       model_.amplitudes[0], cache, past, mask, workspace_, out, block_inputs);
  }

  // Code 0 belongs to the next frame, so it takes the last row.
  void pick(int64_t codebook, Floats hidden, const Part<Sampling>& sampler, const Tensor& noise,
            bool forbid_stop) const {
    const Linear& head = model_.heads[static_cast<size_t>(codebook)];
    multiply(head, hidden, sequences_, {at(layout_.logits)});
    const int64_t row = (codebook == 0 ? std::ssize(model_.heads) : codebook) - 1;
    const View logits(context_, at(layout_.logits), Type::kFloat32, {sequences_, head.rows});
    const View tokens(context_, codes_ + row * sequences_, Type::kInt64, {sequences_});
    sample(context_, sampler, logits.named({"a head's logits"}), noise, forbid_stop, tokens.named({"codes"}));
  }

 private:
  float* at(int64_t offset) const { return workspace_.data<float>() + offset; }

  CodeSum sum_of(int64_t from, int64_t count, Floats out) const {
    CodeSum job;
    for (int64_t codebook = from; codebook < from + count; ++codebook) {
      job.tables[job.count] = model_.tables[static_cast<size_t>(codebook)];
      job.codes[job.count++] = codebook == 0 ? first_ : codes_ + (codebook - 1) * sequences_;
    }
    job.sequences = sequences_;
    job.width = job.added_stride = model_.tables[0].columns;
    job.out = out;
    return job;
  }

  // [sequences, width]: of each sequence's last query in the predictor's step.
  Floats last_hidden(int64_t queries) const {
    const Floats last{at(layout_.hidden + (queries - 1) * predictor_.width())};
    if (queries == 1 || sequences_ == 1) return last;
    CodeSum copy;
    copy.added = last;
    copy.added_stride = queries * predictor_.width();
    copy.sequences = sequences_;
    copy.width = predictor_.width();
    copy.out = {at(layout_.last_hidden)};
    run(context_, copy);
    return copy.out;
  }

  void multiply(const Linear& linear, Floats x, int64_t tokens, Floats out) const {
    Projection job;
    job.matrices = Matrices::only(linear);
    job.x = x;
    job.tokens = tokens;
    job.out = out;
    job.may_round_inputs = is_as_precise(linear, type_);
    run(context_, job, at(0));
  }

  const Context& context_;
  const Codebooks& model_;
  const Stack& predictor_;
  Type type_;
  int64_t sequences_;
  const int64_t* first_;
  int64_t* codes_;
  const Tensor& workspace_;
  FrameLayout layout_;
};

void require_sequences(int64_t sequences) {
  require(sequences >= 1 && sequences <= kMaxProjectionTokens / kFirstQueries, "a frame takes from 1 to ",
          kMaxProjectionTokens / kFirstQueries, " sequences, but got ", sequences);
}

}  // namespace

Handle* make_codebooks(const Context& context, const StackHandle& talker, const StackHandle& predictor,
                       const List<Part<Linear>>& projection, const List<Part<Linear>>& tables,
                       const List<Part<Linear>>& heads, const List<Tensor>& frequencies,
                       const List<double>& amplitudes) {
  require(tables.size() >= 2 && tables.size() <= kMaxCodebooks && heads.size() == tables.size(), "there must be 2 to ",
          kMaxCodebooks, " tables and as many heads, but there are ", tables.size(), " and ", heads.size());
  require(projection.size() <= 1, "projection must hold no matrix or one, but holds ", projection.size());
  require(frequencies.size() == 2 && amplitudes.size() == 2, "frequencies and amplitudes must each hold two items");
  Codebooks model;
  model.talker = &talker;
  model.predictor = &predictor;
  const int64_t wide = talker.on(context).width();
  const int64_t narrow = predictor.on(context).width();
  if (projection.size() == 1) model.projection = projection[0].on(context);
  require(projection.size() == 1 ? model.projection.columns == wide && model.projection.rows == narrow : wide == narrow,
          "projection must lead from the talker's width, ", wide, ", to the predictor's, ", narrow);
  for (int64_t index = 0; index < tables.size(); ++index) {
    const Linear& table = model.tables.emplace_back(tables[index].on(context));
    const Linear& head = model.heads.emplace_back(heads[index].on(context));
    require(table.input_order == nullptr && head.input_order == nullptr && model.projection.input_order == nullptr,
            "tables, heads and projection must have no input order");
    require(table.columns == wide && !table.bias, "tables[", index, "] must have the talker's width, ", wide,
            ", and no bias");
    require(head.columns == (index == 0 ? wide : narrow), "heads[", index, "] must have its stack's width, but has ",
            head.columns, " columns");
    require(head.rows <= table.rows && (index == 0 || head.rows == model.heads[1].rows), "heads[", index,
            "] must have no more rows than its table, and the predictor's heads must be of one size");
  }
  for (const int index : {0, 1}) {
    const int64_t pairs = (index == 0 ? talker : predictor).on(context).heads().size / 2;
    const Tensor own = frequencies[index];
    model.frequencies[index] = own.has_type(Type::kFloat32).has_shape({pairs}).is_contiguous().data<float>();
    model.amplitudes[index] = amplitudes[index];
  }
  return new Part(context, std::move(model));
}

int64_t frame_workspace_size(const Context& context, const Part<Codebooks>& codebooks, int64_t sequences) {
  require_sequences(sequences);
  return FrameLayout(context, codebooks.on(context), sequences).size;
}

int64_t frame(const Context& context, const Part<Codebooks>& codebooks, const List<Part<Sampling>>& samplers,
              const List<Tensor>& noise, bool forbid_stop, const Tensor& first, const Tensor& hidden,
              const Tensor& added, const Tensor& positions, const Tensor& cache, int64_t past, const Tensor& mask,
              const Tensor& workspace, const Tensor& codes, const Tensor& out, const Tensor& block_inputs) {
  const Codebooks& model = codebooks.on(context);
  const int64_t count = std::ssize(model.tables);
  require(samplers.size() == 2, "samplers must hold the talker's and the predictor's, but holds ", samplers.size());
  require(noise.size() == count, "noise must hold an item for each of ", count, " codebooks, but holds ", noise.size());
  const int64_t sequences = first.has_type(Type::kInt64).has_shape({kAnySize}).is_contiguous().count();
  require_sequences(sequences);
  codes.has_type(Type::kInt64).has_shape({count, sequences}).is_contiguous();
  const Floats state = floats_of(hidden.has_shape({sequences, 1, model.tables[0].columns}));
  const Floats extra = floats_of(added.has_shape_of(hidden));
  const Floats next_state = floats_of(out.has_shape_of(hidden).has_type(Type::kFloat32));
  require_floats(cache);

  const Frame parts(context, model, cache.type(), first, codes, workspace);
  for (int64_t codebook = 1; codebook < count; ++codebook)
    parts.predict(codebook, state, samplers[1], noise[codebook - 1]);
  const int64_t path = parts.talk(extra, positions, cache, past, mask, out, block_inputs);
  parts.pick(0, next_state, samplers[0], noise[count - 1], forbid_stop);
  return path;
}

}  // namespace opsmith::inference
