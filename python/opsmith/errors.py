"""opsmith's own exception and warning."""


class BuildError(RuntimeError):
    """An op could not be found or built. The message holds the compiler's own words, if it was the one that failed."""


class FallbackWarning(UserWarning):
    """A call ran on the model's stock code instead of opsmith's kernels. The message says why."""
