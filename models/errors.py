"""Why a model cannot run."""


class ModelError(Exception):
    """The model cannot be loaded, and trying again will not help."""


class NotPageable(ModelError):
    """The model mixes tokens in some way that paged attention does not cover."""


def out_of_memory(error: BaseException) -> bool:
    """Python, the kernel and torch each have their own way to say it."""
    return isinstance(error, MemoryError) or any(
        sign in str(error).lower() for sign in ("out of memory", "allocate memory")
    )
