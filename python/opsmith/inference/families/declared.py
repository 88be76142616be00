"""Classes that were declared to be like a family. Their code is unknown, so a trial says which calls are ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from opsmith.inference import masks, native
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import trial
from opsmith.inference.families.call import Call
from opsmith.inference.families.family import Family, Forward
from opsmith.inference.stack import Stack

# Values that ask for nothing.
_NEUTRAL = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


def _plain_positions(positions: Any) -> Any:
    """M-RoPE has a position for each of three axes, often as floats. Where the three are equal it is RoPE."""
    if type(positions) is not Tensor or not native.may_synchronize(positions):
        return positions
    if positions.dim() == 3:
        if len(positions) != 3 or (positions.stride(0) != 0 and (positions != positions[0]).any()):
            raise UnsupportedError("its position_ids differ between the axes of M-RoPE")
        positions = positions[0]
    return positions.long() if positions.is_floating_point() and not positions.frac().any() else positions


class Declared(Family):
    def __init__(self, stack_class: Any) -> None:
        super().__init__(stack_class)
        self._tried: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
        self.package = stack_class.__module__.partition(".")[0]

    def require(self, part: Any, *names: str) -> Any:
        """A part may have any class of its package or of transformers. The trial judges it."""
        if not self.is_own(part) and type(part) is not getattr(nn, names[0], None):
            raise UnsupportedError(f"its {names[0]} is a {type(part).__name__} from another package")
        return part

    @contextmanager
    def _missing_parts_refused(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, IndexError, TypeError) as error:
            raise UnsupportedError(f"it lacks a part of its family, {self.row.like}: {error}") from None

    def bind(self, model: Any, only: int | None = None) -> Stack:
        with self._missing_parts_refused():
            return super().bind(model, only)

    def verify(self, model: Any, forward: Forward) -> None:
        def ours(stand_in: nn.Module, arguments: dict[str, Any]) -> Any:
            return forward(self.bind(stand_in), self._call(stand_in, dict(arguments)))

        with self._missing_parts_refused():
            self._tried[model] = trial.run(self, model, ours)

    def _call(self, model: Any, given: dict[str, Any]) -> Call:
        if self.row.mrope and "position_ids" in given:
            given["position_ids"] = _plain_positions(given["position_ids"])
        return super().call(model, (), given)

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        self.dialect.signature.bind(model, *args, **kwargs)
        given = dict(zip(self.dialect.positional, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        tried = self._tried.get(model)
        if tried is None:
            # Calibration reads a call's inputs before the model is bound.
            return self._call(model, given)
        untried = {name for name in given.keys() - tried if given[name] is not _NEUTRAL.get(name)}
        if untried:
            raise UnsupportedError(f"its trial did not cover {', '.join(sorted(untried))}")
        call = self._call(model, given)
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if call.wants_hidden_states and "output_hidden_states" not in tried:
            raise UnsupportedError("its trial did not cover output_hidden_states")
        if (mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)) or (
            call.cache is not None and not call.use_cache
        ):
            raise UnsupportedError("its trial did not cover a mask that is not 2-D, or a cache without use_cache")
        may_be_packed = positions is not None and mask is None and not call.use_cache and call.queries > 1
        if may_be_packed and masks.of_packed_sequences(given["position_ids"].reshape(-1, call.queries)) is not None:
            raise UnsupportedError("its trial did not cover packed sequences")
        return call
