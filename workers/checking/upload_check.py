"""Check a file that came over HTTP. The server runs this as a program, and so never loads torch itself.

It reads the settings, the uploads' ids and the job's options as JSON, and writes {"report": …, "options": …}
or {"error": "…"}. Unlike the command, it opens no folder and no image that the file or the options name.
"""

import json
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial

import transformers

from ...engine.options import EngineOptions
from ...jobs.api.drafts import open_uploads
from ...jobs.backend import Backend
from ...jobs.phases.aliases import resolve_for_caller, resolve_model
from ...jobs.phases.validation import validate_rows
from ...jobs.protocol.options import JobOptions
from ...jobs.settings import Settings
from ...storage.errors import BatchlineError
from .dry_run import JobCheck, Report, options_to_check
from .pipeline_check import check_pipeline
from .question_check import check_questions


def check_upload(
    settings: Settings, uploads: dict[str, str], options: JobOptions
) -> tuple[Report, JobOptions]:
    """Check an upload, and return also the options with any labels that the examples have.

    Every model that the options name must have passed `resolve_for_caller`.
    """
    aliases = {name: resolve_model(name, settings.aliases) for name in settings.aliases}
    backend = Backend(settings.model_copy(update={"aliases": aliases}))
    # In an empty folder, a name on the hub cannot also be that of a folder beside the server.
    with (
        open_uploads(backend, uploads["input"], uploads.get("examples"), options) as source,
        tempfile.TemporaryDirectory() as empty,
        chdir(empty),
    ):
        options = check_questions(options, aliases)
        if options.phases:
            return check_pipeline(backend, source, options, EngineOptions()), options
        warnings = source.new_warnings()
        options = options_to_check(source, options, warnings)
        check = JobCheck(backend, options, EngineOptions())
        resolve = partial(resolve_for_caller, aliases=aliases)
        for record, row in validate_rows(source, options, warnings, resolve):
            check.add(record.line, row)
        return check.finish(warnings), options


def main() -> None:
    transformers.logging.set_verbosity_error()
    given = json.load(sys.stdin)
    try:
        with redirect_stdout(sys.stderr):
            report, options = check_upload(
                Settings(**given["settings"]), given["uploads"], JobOptions(**given["options"])
            )
        print(json.dumps({"report": report, "options": options.stored()}))
    except BatchlineError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()
