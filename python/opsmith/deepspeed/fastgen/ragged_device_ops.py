"""DeepSpeed's `ragged_device_ops` module: the ragged batch, the blocked KV cache, and the steps around the experts."""

import torch
from torch import Tensor

from opsmith.deepspeed.fastgen.native import op, with_workspace


def ragged_embed(
    out: Tensor,
    ids: Tensor,
    table: Tensor,
    position_table: Tensor | None,
    position_offset: int,
    batch: Tensor,
    seqs: Tensor,
    tokens_to_seq: Tensor,
    kv_ptrs: Tensor,
) -> None:
    op().fastgen_embed(out, ids, table, position_table, position_offset, seqs, tokens_to_seq)


def gather_for_logits(out: Tensor, x: Tensor, batch: Tensor, seqs: Tensor) -> None:
    op().fastgen_last_rows(out, x, batch, seqs)


def linear_kv_copy(cache: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Tensor, *tables: Tensor) -> None:
    """Here and in the next two, `tables` are `seqs`, `tokens_to_seq` and `kv_ptrs`."""
    with_workspace(op().fastgen_append, cache, q, k, v, 0, 0.0, None, *tables)


def kv_rotary_embeddings(
    cache: Tensor, q: Tensor, k: Tensor, v: Tensor, rotary_dim: int, theta: float, batch: Tensor, *tables: Tensor
) -> None:
    with_workspace(op().fastgen_append, cache, q, k, v, rotary_dim, theta, None, *tables)


def kv_trained_rotary_embeddings(
    cache: Tensor, q: Tensor, k: Tensor, v: Tensor, frequencies: Tensor, batch: Tensor, *tables: Tensor
) -> None:
    with_workspace(op().fastgen_append, cache, q, k, v, 2 * frequencies.numel(), 0.0, frequencies, *tables)


def build_atoms(
    atoms: Tensor, batch: Tensor, seqs: Tensor, kv_ptrs: Tensor, q_block_size: int, kv_block_size: int
) -> int:
    count: int = op().fastgen_build_atoms(atoms, batch, seqs, kv_ptrs, kv_block_size)
    return count


class _AtomSizes:
    """Attention is planned on the host. Reading a GPU's atoms waits for it, so all layers of a step share one read."""

    def __init__(self) -> None:
        # The tensor is held so that no other can have its address.
        self._last: tuple[object, list[int], Tensor | None] = (None, [], None)

    def __call__(self, atoms: Tensor) -> list[int]:
        # An inference tensor has no version.
        key = object() if atoms.is_cpu or atoms.is_inference() else (atoms.data_ptr(), atoms.shape, atoms._version)
        last_key, sizes, _ = self._last
        if key != last_key:
            measured = torch.empty(4, dtype=torch.int64, device="cpu")
            op().fastgen_atom_sizes(atoms.cpu(), measured)
            sizes = measured.tolist()
            self._last = key, sizes, atoms
        return sizes


_sizes_of = _AtomSizes()


def flash_attn_by_atoms(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor, scale: float, is_causal: bool
) -> None:
    if not is_causal:
        raise ValueError("flash_attn_by_atoms is always causal, as DeepSpeed's models are")
    with_workspace(op().fastgen_attend, out, q, k, v, atoms, _sizes_of(atoms), scale)


def top_k_gating(
    counts: Tensor, scores: Tensor, assignments: Tensor, offsets: Tensor, logits: Tensor, batch: Tensor
) -> None:
    with_workspace(op().fastgen_gate, counts, scores, assignments, offsets, logits, batch)


def moe_scatter(
    out: Tensor, ends: Tensor, slots: Tensor, x: Tensor, counts: Tensor, assignments: Tensor, offsets: Tensor
) -> None:
    op().fastgen_scatter(out, ends, slots, x, counts, assignments, offsets)


def moe_gather(out: Tensor, rows: Tensor, scores: Tensor, slots: Tensor, counts: Tensor, normalize: bool) -> None:
    with_workspace(op().fastgen_gather, out, rows, scores, slots, counts, bool(normalize))
