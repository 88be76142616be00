// Nested codebooks. A frame of speech has a code from each of K codebooks. A large stack, the talker, takes a step for
// each frame and picks its first code. A small one, the predictor, starts afresh in each frame and picks the others:
//
//   predictor    hidden, code 0 -> code 1 -> code 2 ... -> code K - 1      a table and a head for each codebook
//   talker       the sum of the K embeddings, plus `added` -> the next hidden state, and the next frame's code 0
#pragma once

#include <vector>

#include "description.hpp"

namespace opsmith::inference {

struct Codebooks {
  // A handle keeps the arguments that made it alive.
  const StackHandle* talker = nullptr;
  const StackHandle* predictor = nullptr;
  Linear projection;  // from the talker's width to the predictor's; has no rows if there is none
  std::vector<Linear> tables;
  std::vector<Linear> heads;  // the first is the talker's
  // RoPE, for the talker and then the predictor.
  float* frequencies[2] = {};
  double amplitudes[2] = {};
};

inline constexpr const char* kCodebooksSignature =
    "(Handle talker, Handle predictor, Handle[] projection, Handle[] tables, Handle[] heads, Tensor[] frequencies, "
    "float[] amplitudes) -> Handle";

Handle* make_codebooks(const Context& context, const StackHandle& talker, const StackHandle& predictor,
                       const List<Part<Linear>>& projection, const List<Part<Linear>>& tables,
                       const List<Part<Linear>>& heads, const List<Tensor>& frequencies,
                       const List<double>& amplitudes);

int64_t frame_workspace_size(const Context& context, const Part<Codebooks>& codebooks, int64_t sequences);

inline constexpr const char* kFrameSignature =
    "(Handle codebooks, Handle[] samplers, Tensor?[] noise, bool forbid_stop, Tensor first, Tensor hidden, "
    "Tensor added, Tensor positions, Tensor! cache, int past, Tensor? mask, Tensor! workspace, Tensor! codes, "
    "Tensor! out, Tensor!? block_inputs) -> int";

// Returns the path of the talker's step.
int64_t frame(const Context& context, const Part<Codebooks>& codebooks, const List<Part<Sampling>>& samplers,
              const List<Tensor>& noise, bool forbid_stop, const Tensor& first, const Tensor& hidden,
              const Tensor& added, const Tensor& positions, const Tensor& cache, int64_t past, const Tensor& mask,
              const Tensor& workspace, const Tensor& codes, const Tensor& out, const Tensor& block_inputs);

}  // namespace opsmith::inference
