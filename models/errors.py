"""Why a model cannot run."""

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
    """transformers has many ways to object to a checkpoint. Only a lack of memory is worth another try."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelError) or out_of_memory(error):
            raise
        raise ModelError(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}") from error
