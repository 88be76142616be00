"""`generate` on the C++ engine, for greedy search and sampling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from opsmith.inference import engine_loop, generation_options, versions
from opsmith.inference.description import UnsupportedError
from opsmith.inference.engine_loop import Ends, Prompt
from opsmith.inference.families import parts
from opsmith.inference.families.call import check_indices
from opsmith.inference.generation_options import Options
from opsmith.inference.patching import modes, provenance, untouched
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.override import override_of
from opsmith.inference.stack import Stack


def stack_for(model: Any, forward: StackForward, options: Options) -> Stack:
    """Raises UnsupportedError unless only shipped code would run in the model's `generate`, with nobody watching."""
    blocks = forward.__self__
    runner = forward.bind()[1]
    around = [model, *(each for child in model.children() if child is not blocks for each in child.modules())]
    untouched.require_no_hooks([blocks, *around])
    # transformers finds its decoding method by a string.
    methods = [(type(model), name) for name in ("generate", "_sample", "_greedy_search") if hasattr(model, name)]
    code = provenance.provenance_of([*methods, *provenance.calling(type(model))])
    untouched.require_shipped_code([model], code)
    if getattr(model.config, "is_causal", None) is False:
        raise UnsupportedError("its attention looks both ways")
    forward.family.require_plain_embedding(blocks)
    rope = runner.stack.rope
    if not runner.reaches(options.longest_input) or (rope is not None and options.longest_input >= rope.steady_below):
        raise UnsupportedError("its window or RoPE scaling needs transformers' handling of the cache")
    return runner.stack


def options_for(model: Any, forward: StackForward, args: Sequence[Any], kwargs: dict[str, Any]) -> Options:
    if modes.is_transforming() or vars(forward.__self__).get("forward") is not forward:
        raise UnsupportedError("it is being traced, or its stack's forward was replaced")
    return generation_options.resolve(model, args, kwargs)


def require_shipped(*modules: nn.Module) -> None:
    """For modules whose work the engine does without calling them."""
    kinds = dict.fromkeys(map(type, modules))
    code = provenance.provenance_of([method for kind in kinds for method in provenance.calling(kind)])
    untouched.require_shipped_code(modules, code)


def _prompts(options: Options, stack: Stack) -> list[Prompt]:
    """Without their padding, which leaves each token the position that transformers gives it."""
    rows = options.prompt.tolist()
    if options.mask is None:
        return [Prompt(row) for row in rows]
    prompts = []
    for row, kept in zip(rows, options.mask.tolist(), strict=True):
        if not kept[-1] or (any(stack.windows) and kept != sorted(kept)):
            raise UnsupportedError("its prompts are padded elsewhere than on the left")
        penalized = row[kept.index(True) if versions.PENALTY_SKIPS_PADDING else 0 :]
        prompts.append(Prompt([token for token, keep in zip(row, kept, strict=True) if keep], also_penalized=penalized))
    return prompts


def _plan(model: Any, forward: StackForward, args: Sequence[Any], kwargs: dict[str, Any]) -> engine_loop.Loop:
    if not isinstance(model, forward.family.generator_class):
        raise UnsupportedError(f"it is not a {forward.family.generator_class.__name__}")
    options = options_for(model, forward, args, kwargs)
    stack, tables = stack_for(model, forward, options), forward.family.tables(forward.__self__)
    head = parts.projection(model.lm_head, nn.Linear, transposed=False)
    require_shipped(model.lm_head)
    ends = Ends([parts.table(table) for table in tables], None, head)
    check_indices(tables[0], options.prompt, "token")
    return engine_loop.Loop(stack, ends, options, _prompts(options, stack))


def generate(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `model.generate` returns, from the engine where that computes the same."""
    forward = override_of(getattr(model, "base_model", None))
    if isinstance(forward, StackForward) and override_of(model) is None:
        try:
            with torch.no_grad():
                loop = _plan(model, forward, args, kwargs)
        except UnsupportedError as reason:
            forward.stats.count("generate", "stock", str(reason))
        else:
            forward.stats.count("generate", "opsmith")
            return loop.run(forward.stats)
    return model.generate(*args, **kwargs)
