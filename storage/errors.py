"""Errors that are shown to the user as they are, with no traceback."""


class BatchlineError(Exception):
    """Its message says what went wrong, and holds no password or key."""


class Unavailable(BatchlineError):
    """The database or the store cannot be used just now. Trying again may work."""


class Missing(BatchlineError):
    """There is no such object."""


class Refused(BatchlineError):
    """The file, the options or the job named are wrong, and nothing was changed."""


class Unknown(Refused):
    """Nothing has that id."""


class Damaged(BatchlineError):
    """A stored object is gone, or is not what was written."""
