// Attention for any head size and any alignment of the cache, an element at a time. It is slow, and rarely needed.
#include "cuda/attention/attention.cuh"
#include "cuda/attention/split_kv.cuh"

namespace opsmith::inference {
namespace {

constexpr int kThreads = 256;

// The grid is (token, query or key head). A warp applies the norm and RoPE in place, and appends a key and its value to
// the cache.
__global__ void prepare_heads(const __grid_constant__ Attention job, const Batch* batches) {
  const int64_t size = job.heads.size;
  const int64_t key_head = blockIdx.y - job.heads.queries;
  float* head = job.query_of(blockIdx.x, blockIdx.y);
  const auto for_each_index = [](int64_t count, auto body) {
    for (int64_t index = threadIdx.x; index < count; index += kWarpSize) body(index);
    __syncwarp();
  };
  const Norm& norm = key_head < 0 ? job.scoring.query_norm : job.scoring.key_norm;
  if (norm.weight) {
    float squares = 0;
    for_each_index(size, [&](int64_t index) { squares += head[index] * head[index]; });
    const float scale = norm.scale(reduce_lanes(squares, Sum{}));
    for_each_index(size, [&](int64_t index) { head[index] *= scale * norm.gain(index); });
  }
  const int64_t pairs = job.heads.rope_pairs();
  for_each_index(job.rope == nullptr ? 0 : pairs, [&](int64_t index) {
    const float* rope = job.rope + blockIdx.x * size;
    rotate(head[index], head[index + pairs], rope[index], rope[index + pairs]);
  });
  if (key_head < 0) return;
  const Batch& batch = batches[job.batch];
  const QueryPlace place = QueryPlace::of(batch, blockIdx.x);
  const Floats key = batch.cache.data + batch.key_offset(job.layer, place.sequence, key_head, place.position);
  for_each_index(size, [&](int64_t index) {
    key.set(index, head[index]);
    key.set(batch.cache.value_offset + index, head[job.heads.key_width() + index]);
  });
}

// The grid is (token, query head). A thread scores a key, and then sums an element of the values, in the output.
__global__ void __launch_bounds__(kThreads) attend(const __grid_constant__ Attention job, const Batch* batches) {
  __shared__ float weights[kThreads];
  __shared__ int64_t offsets[kThreads];
  const Batch& batch = batches[job.batch];
  const QueryPlace place = QueryPlace::of(batch, blockIdx.x);
  const Floats cache = batch.cache.data;
  const Floats values = cache + batch.cache.value_offset;
  const int64_t size = job.heads.size;
  const int end = batch.end_of_visible(place.position);
  const float* query = job.query_of(blockIdx.x, blockIdx.y);
  float* out = job.out.as<float>() + blockIdx.x * job.heads.width() + blockIdx.y * size;

  for (int64_t element = threadIdx.x; element < size; element += kThreads) out[element] = 0;
  float largest = kLowestScore;
  float total = 0;
  for (int first = batch.first_visible(place.position, job.scoring.window); first < end; first += kThreads) {
    const int key = first + threadIdx.x;
    int64_t offset = 0;
    float score = -INFINITY;
    if (key < end) {
      offset = batch.key_offset(job.layer, place.sequence, blockIdx.y / job.heads.group(), key);
      float sum = 0;
      for (int64_t element = 0; element < size; ++element) sum += query[element] * cache.get(offset + element);
      score = sum * job.scoring.scale + batch.mask.bias(batch.mask.row(place.sequence, blockIdx.y, place.query), key);
    }
    const float raised = fmaxf(largest, reduce_block(score, Max{}, kLowestScore));
    const float keep = __expf(largest - raised);
    largest = raised;
    offsets[threadIdx.x] = offset;
    weights[threadIdx.x] = __expf(score - largest);
    total = total * keep + reduce_block(weights[threadIdx.x], Sum{});
    for (int64_t element = threadIdx.x; element < size; element += kThreads) {
      float sum = out[element] * keep;
      for (int index = 0; index < min(kThreads, end - first); ++index)
        sum += weights[index] * values.get(offsets[index] + element);
      out[element] = sum;
    }
  }
  for (int64_t element = threadIdx.x; element < size; element += kThreads)
    out[element] = weighted_mean(out[element], total);
}

}  // namespace

void launch_unaligned_append(const Launcher& launcher, const Attention& job, const AttentionState& state) {
  const dim3 blocks(static_cast<unsigned>(job.tokens), static_cast<unsigned>(job.heads.queries + job.heads.keys));
  launcher.launch(prepare_heads, {blocks, kWarpSize}, job, state.batches);
}

void launch_unaligned_attention(const Launcher& launcher, const Attention& job, const AttentionState& state) {
  const dim3 blocks(static_cast<unsigned>(job.tokens), static_cast<unsigned>(job.heads.queries));
  launcher.launch(attend, {blocks, kThreads}, job, state.batches);
}

}  // namespace opsmith::inference
