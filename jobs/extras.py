"""Libraries that only one feature needs."""

from importlib.util import find_spec

from ..storage.errors import Refused

_LIBRARIES = {"excel": "openpyxl"}  # by the optional extra that installs each


def require(extra: str) -> None:
    if not find_spec(_LIBRARIES[extra]):
        raise Refused(f"this needs {_LIBRARIES[extra]}. In batchline's clone, run pip install '.[{extra}]'.")
