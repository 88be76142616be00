"""Each `opsmith.load`, under a token by which traced code names it. This imports no torch."""

from __future__ import annotations

import itertools
import weakref

from opsmith import _bridge

_serials = itertools.count()
_by_token: weakref.WeakValueDictionary[str, Load] = weakref.WeakValueDictionary()


class Load:
    """Its token is its own, so a compiled graph never runs the code of another load."""

    def __init__(self, capsule: _bridge.OpCapsule) -> None:
        self.capsule = capsule
        self.token = f"load{next(_serials)}"
        _by_token[self.token] = self


def find(token: str) -> Load:
    return _by_token[token]
