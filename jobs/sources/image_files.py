"""Put the image that a cell names into its row, for a template's `image` filter."""

import base64
import re
from pathlib import Path
from typing import Any

from jinja2 import pass_context

from ...engine.requests import IMAGE_MARK, Refusal
from ..protocol.messages import MAX_IMAGES, content_with_images, is_data_url

MAX_BYTES = 48 << 20  # of all the files of one row
_KINDS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp", "gif": "gif", "bmp": "bmp"}
_KINDS |= {"tif": "tiff", "tiff": "tiff"}
# Unicode keeps 32 code points from IMAGE_MARK on for a program's own use. The filter prints one for each image.
_MARKS = [chr(ord(IMAGE_MARK) + number) for number in range(MAX_IMAGES)]
_ANY_MARK = re.compile(f"[{_MARKS[0]}-{_MARKS[-1]}]")


class ImageCells:
    """Hold the cells that went through the filter in one rendering of a template."""

    def __init__(self) -> None:
        # That files are named from. With none, no file is opened, since the submitter is not at this machine.
        self.folder: Path | None = None
        self.cells: list[Any] = []

    @pass_context  # or Jinja would call it only once for a constant, as it compiles the template
    def filter(self, _context: Any, cell: Any) -> str:
        if len(self.cells) == MAX_IMAGES:
            raise ValueError(f"a row may have at most {MAX_IMAGES} images")
        self.cells.append(cell)
        return _MARKS[len(self.cells) - 1]

    def contents(self, texts: list[str]) -> list[str | list[dict[str, Any]]]:
        """Turn each text that was rendered into a message's content, or raise a Refusal."""
        marks = _ANY_MARK.findall("".join(texts))
        if sorted(marks) != _MARKS[: len(self.cells)]:
            raise Refusal("the template must print each image once, and no cell may hold U+FDD0 to U+FDEF.")
        urls = {}
        room = MAX_BYTES
        for mark, cell in zip(_MARKS, self.cells, strict=False):
            urls[mark] = self._as_url(cell, room)
            room -= len(urls[mark]) * 3 // 4
        printed = (urls[mark] for mark in marks)
        return [content_with_images(_ANY_MARK.sub(IMAGE_MARK, text), printed) for text in texts]

    def _as_url(self, cell: Any, room: int) -> str:
        if not isinstance(cell, str) or not cell.strip():
            raise _refusal("the image's cell should hold the path of a file, or a data URL")
        name = cell.strip()
        if is_data_url(name):
            return name
        shown = repr(name[:200])
        if "://" in name:
            raise _refusal(f"the image {shown} is not fetched. Download it, and give its path")
        if not self.folder:
            raise _refusal(
                f"a worker reads this job's rows, and opens no file such as {shown}. Use data URLs"
            )
        path = self.folder / name
        if not (kind := _KINDS.get(path.suffix[1:].lower())):
            raise _refusal(f"the image {shown} should end in one of .{', .'.join(_KINDS)}")
        try:
            if not path.is_file():
                raise _refusal(f"there is no image {shown} in {self.folder}")
            if path.stat().st_size > room:
                raise _refusal(f"with {shown}, the row's images are over the limit of {MAX_BYTES >> 20} MiB")
            return f"data:image/{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
        except OSError as error:
            raise _refusal(f"the image {shown} cannot be read: {error.strerror}") from None


def _refusal(problem: str) -> Refusal:
    return Refusal(f"{problem}.", "messages", "invalid_image")
