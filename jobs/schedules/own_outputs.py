"""Tell the results of earlier runs from the inputs that they lie among."""

import re

from ...storage.errors import Refused
from ...storage.locations import is_hidden, resolved, stem
from ..outputs.folders.part_folder import PART_NAME

_DAY = r"\d{4}-\d\d-\d\d(?:-\d+)?"
_FILLED = {"date": _DAY, "yesterday": _DAY, "time": r"\d{4}(?:-\d+)?", "name": "(.+)", "part": PART_NAME}


class OwnOutputs:
    """Recognise the files below an input's folder that an output's pattern may have named, at any earlier time."""

    def __init__(self, pattern: str | None, folder: str) -> None:
        self._pattern = resolved(pattern) if pattern and pattern != "-" else ""
        if pattern and pattern.endswith("/"):
            self._pattern += "/{part}"
        self._folder = folder

    def name_in(self, file: str) -> str | None:
        """Return the {name} of which a file may be the output: empty if the pattern has none, None if it is not one."""
        if not (match := _as_regex(self._pattern).fullmatch(resolved(file))):
            return None
        name = match[1] if match.groups() else ""
        # Any file matches a bare {name}.jsonl. An output's path has something more than its {name}.
        path = self._path_of(file)
        return name if name in path and name != path else None

    def includes(self, file: str) -> bool:
        """Say whether a file is an output. Raises Refused if it may as well be an input, since they share a folder."""
        if (name := self.name_in(file)) is None:
            return False
        if name.count("/") == self._path_of(file).count("/"):
            self.refuse(file)
        return True

    def refuse(self, file: str) -> None:
        """Raise Refused if a file that is named as an input may be an output."""
        if self.name_in(file) is not None:
            raise Refused(
                f"{file} is among the inputs, and is named like an output. Give the results a folder of their own."
            )

    def may_be_in(self, folder: str) -> bool:
        """Say whether outputs go below a folder, other than under a hidden name."""
        folder = resolved(folder)
        steps = self._pattern.split("/")
        depth = folder.count("/") + 1
        above, below = "/".join(steps[:depth]), "/".join(steps[depth:])
        is_below = bool(below) and "{name}" not in above and _as_regex(above).fullmatch(folder)
        return bool(is_below) and not is_hidden(below)

    def _path_of(self, file: str) -> str:
        folders, slash, last = file.removeprefix(self._folder).rpartition("/")
        return folders + slash + stem(last)


def _as_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(
        re.sub(
            r"\\\{(date|yesterday|time|name|part)\\\}", lambda found: _FILLED[found[1]], re.escape(pattern)
        )
    )
