"""The packages of the extra `llm`. Each is imported when first needed: together they would double the start-up time."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    """Goes around such an import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the package {error.name}, which is not installed\n"
            '  fix: run pip install ".[llm]" in opsmith\'s checkout, or pip install "WHEEL[llm]" with its wheel',
            name=error.name,
        ) from None
