"""Why a model cannot run. Imports neither torch nor transformers."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """The model cannot be loaded. Unless this is a WorkerLacks, the fault seems to lie in the model itself."""


class NotPageable(ModelError):
    """The model mixes tokens in some way that paged attention does not cover."""


class WorkerLacks(ModelError):
    """This worker lacks something that another may have: the memory, the files, a token, the hub, a driver."""


def out_of_memory(error: BaseException) -> bool:
    """Python, the kernel and torch each have their own way to say it."""
    return isinstance(error, MemoryError) or any(
        sign in str(error).lower() for sign in ("out of memory", "allocate memory")
    )


def is_lack_of_host(error: BaseException) -> bool:
    """Whether an error from a library is about this machine, and not about the model."""
    if isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno):
        return True
    return out_of_memory(error) or names_missing_tool(str(error))


def names_missing_tool(message: str) -> bool:
    """torch and Triton report a driver or a C compiler that they lack only in the words of a RuntimeError."""
    return any(sign in message.lower() for sign in ("driver", "c compiler", "python.h", "no kernel image"))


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
        kind = WorkerLacks if is_lack_of_host(error) else ModelError
        raise kind(f"{type(error).__name__}: {message[:500]}") from error
