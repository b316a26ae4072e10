"""Print why a model of the hub cannot be found, or else nothing. The server runs this as a program."""

import sys
from contextlib import redirect_stdout

from ...models.checkpoints.files import find_description
from ...models.errors import ModelError


def main() -> None:
    try:
        with redirect_stdout(sys.stderr):
            find_description(sys.argv[1], None)
    except ModelError as error:
        print(error)


if __name__ == "__main__":
    main()
