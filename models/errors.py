"""Why a model cannot run. Imports neither torch nor transformers."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """The model cannot be loaded, and trying again will not help."""


class NotPageable(ModelError):
    """The model mixes tokens in some way that paged attention does not cover."""


class MemberLacks(ModelError):
    """One host of a group has no copy of the model that it may use. Another host might."""


def out_of_memory(error: BaseException) -> bool:
    """Python, the kernel and torch each have their own way to say it."""
    return isinstance(error, MemoryError) or any(
        sign in str(error).lower() for sign in ("out of memory", "allocate memory")
    )


@contextmanager
def loading() -> Iterator[None]:
    """Turn whatever transformers raises about a checkpoint into a ModelError.

    A lack of memory passes through, since it alone is worth another try.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelError) or out_of_memory(error):
            raise
        message = " ".join(str(error).split())
        raise ModelError(f"{type(error).__name__}: {message[:500]}") from error
