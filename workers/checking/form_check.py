"""Do for the page's form what a command does before it submits. The server runs this as a program.

It reads the aliases, the job's options and the models to look for as JSON. It writes {"options": …}, which are those to
submit, or {"missing": [model, why]}, or {"error": "…"}. It loads neither torch nor transformers.
"""

import json
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from typing import Any

from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import JobOptions
from ...models.checkpoints.files import find_description
from ...models.errors import ModelError
from ...storage.errors import BatchlineError
from .question_check import check_questions


def check_form(options: JobOptions, aliases: dict[str, str], models: list[str]) -> dict[str, Any]:
    """Check a form's options. Every model must have passed `resolve_for_caller`."""
    for model in models:
        try:
            find_description(model, None)
        except ModelError as error:
            return {"missing": [model, str(error)]}
    aliases = {name: resolve_model(name, aliases) for name in aliases}
    # In an empty folder, a name on the hub cannot also be that of a folder beside the server.
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        try:
            return {"options": check_questions(options, aliases).stored()}
        except BatchlineError as error:
            return {"error": str(error)}


def main() -> None:
    given = json.load(sys.stdin)
    with redirect_stdout(sys.stderr):
        answer = check_form(JobOptions(**given["options"]), given["aliases"], given["models"])
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
