"""Import the libraries that only one feature needs."""

import sys
from importlib import import_module
from types import ModuleType

from ..storage.errors import Refused

_LIBRARIES = {  # by the optional extra that installs each
    "excel": "openpyxl",
    "sql": "duckdb",
    "zstd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}


def require(extra: str) -> ModuleType:
    try:
        return import_module(_LIBRARIES[extra])
    except ImportError:
        advice = f"In batchline's clone, run pip install '.[{extra}]'."
        raise Refused(f"this needs {_LIBRARIES[extra]}. {advice}") from None
