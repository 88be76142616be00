// The functions behind the ops of DeepSpeed's inference v2 (FastGen): docs/transformer-inference-op.md.
#pragma once

#include "description.hpp"

namespace opsmith::inference::fastgen {

inline constexpr const char* kNormSignature =
    "(Tensor! out, Tensor!? sum, Tensor x, Tensor? addend, Tensor gamma, Tensor? beta, float epsilon, "
    "Tensor!? workspace) -> int";
int64_t norm(const Context& context, const Tensor& out, const Tensor& sum, const Tensor& x, const Tensor& addend,
             const Tensor& gamma, const Tensor& beta, double epsilon, const Tensor& workspace);

inline constexpr const char* kActivationSignature = "(Tensor! out, Tensor x, Tensor? bias, str activation, bool gated)";
void activation(const Context& context, const Tensor& out, const Tensor& x, const Tensor& bias, const char* name,
                bool gated);

inline constexpr const char* kLinearSignature = "(Tensor! out, Tensor x, Handle matrix, Tensor!? workspace) -> int";
int64_t linear(const Context& context, const Tensor& out, const Tensor& x, const Part<Linear>& matrix,
               const Tensor& workspace);

inline constexpr const char* kEmbedSignature =
    "(Tensor! out, Tensor ids, Tensor table, Tensor? position_table, int position_offset, Tensor seqs, "
    "Tensor tokens_to_seq)";
void embed(const Context& context, const Tensor& out, const Tensor& ids, const Tensor& table,
           const Tensor& position_table, int64_t position_offset, const Tensor& seqs, const Tensor& tokens_to_seq);

inline constexpr const char* kLastRowsSignature = "(Tensor! out, Tensor x, Tensor batch, Tensor seqs)";
void last_rows(const Context& context, const Tensor& out, const Tensor& x, const Tensor& batch, const Tensor& seqs);

inline constexpr const char* kAppendSignature =
    "(Tensor! cache, Tensor! q, Tensor k, Tensor v, int rotated, float theta, Tensor? frequencies, Tensor seqs, "
    "Tensor tokens_to_seq, Tensor kv_ptrs, Tensor!? workspace) -> int";
int64_t append(const Context& context, const Tensor& cache, const Tensor& q, const Tensor& k, const Tensor& v,
               int64_t rotated, double theta, const Tensor& frequencies, const Tensor& seqs,
               const Tensor& tokens_to_seq, const Tensor& kv_ptrs, const Tensor& workspace);

inline constexpr const char* kAtomsSignature =
    "(Tensor! atoms, Tensor batch, Tensor seqs, Tensor kv_ptrs, int block_size) -> int";
int64_t build_atoms(const Context& context, const Tensor& atoms, const Tensor& batch, const Tensor& seqs,
                    const Tensor& kv_ptrs, int64_t block_size);

inline constexpr const char* kAtomSizesSignature = "(Tensor atoms, Tensor! sizes)";
void atom_sizes(const Context& context, const Tensor& atoms, const Tensor& sizes);

inline constexpr const char* kAttendSignature =
    "(Tensor! out, Tensor q, Tensor k, Tensor v, Tensor atoms, int[] sizes, float scale, Tensor!? workspace) -> int";
int64_t attend(const Context& context, const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& atoms, const List<int64_t>& sizes, double scale, const Tensor& workspace);

inline constexpr const char* kGateSignature =
    "(Tensor! counts, Tensor! scores, Tensor! assignments, Tensor! offsets, Tensor logits, Tensor batch, "
    "Tensor!? workspace) -> int";
int64_t gate(const Context& context, const Tensor& counts, const Tensor& scores, const Tensor& assignments,
             const Tensor& offsets, const Tensor& logits, const Tensor& batch, const Tensor& workspace);

inline constexpr const char* kScatterSignature =
    "(Tensor! out, Tensor! ends, Tensor! slots, Tensor x, Tensor counts, Tensor assignments, Tensor offsets)";
void scatter(const Context& context, const Tensor& out, const Tensor& ends, const Tensor& slots, const Tensor& x,
             const Tensor& counts, const Tensor& assignments, const Tensor& offsets);

inline constexpr const char* kGatherSignature =
    "(Tensor! out, Tensor rows, Tensor scores, Tensor slots, Tensor! counts, bool normalizes, "
    "Tensor!? workspace) -> int";
int64_t gather(const Context& context, const Tensor& out, const Tensor& rows, const Tensor& scores, const Tensor& slots,
               const Tensor& counts, bool normalizes, const Tensor& workspace);

}  // namespace opsmith::inference::fastgen
