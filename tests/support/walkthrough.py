"""Follow a page as its reader would: type its `sh` blocks into one shell, and look for its `text` blocks in the output.

A `text` block shows some of the lines that the `sh` block before it prints, in their order. In it, … stands for any
text. A number with a decimal point may be a little off, since the last digits depend on the processor.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .forking import stand_in
from .site import BATCHLINE

EXAMPLES = Path(__file__).parents[2] / "examples"
DECIMAL = r"(\d+\.\d+)(%?)"
POINTS_OFF, FRACTION_OFF = 2.0, 0.02  # the tolerances of a percentage, and of any other decimal


@dataclass(frozen=True)
class Step:
    commands: str
    shown: list[str]


def steps_in(text):
    steps = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            steps.append(Step(block, []))
        elif language == "text":
            steps[-1].shown.extend(line for line in block.splitlines() if line.strip() not in ("", "…"))
    return steps


def matches(shown, printed):
    pattern, figures = "", []
    for before, number, percent in re.findall(rf"(.*?)(?:{DECIMAL}|$)", " ".join(shown.split())):
        pattern += ".*".join(map(re.escape, before.split("…")))
        if number:
            pattern += rf"(\d+(?:\.\d+)?){percent}"
            figures.append((float(number), POINTS_OFF if percent else FRACTION_OFF))
    found = re.fullmatch(pattern, " ".join(printed.split()))
    return bool(found) and all(
        abs(float(number) - figure) <= tolerance
        for number, (figure, tolerance) in zip(found.groups(), figures, strict=True)
    )


def first_missing(shown, output):
    """Return the first of the shown lines that is not printed after the ones before it, or None."""
    printed = iter(output.splitlines())
    return next((line for line in shown if not any(matches(line, one) for one in printed)), None)


def follow(site, steps):
    """Run the steps in the site's folder, and fail if a command does, or if a line that they show is not printed."""
    assert any(step.shown for step in steps)
    (site.folder / "examples").symlink_to(EXAMPLES)
    logs = [site.folder / f"step-{number}.log" for number in range(len(steps))]
    script = "set -eo pipefail\n" + "".join(
        f"{{\n{step.commands}}} >>{log.name} 2>&1\n" for step, log in zip(steps, logs, strict=True)
    )
    environment = site.environment_with(None, {"PATH": _path_for(site), "no_proxy": "127.0.0.1"})
    with subprocess.Popen(
        ["bash", "-c", script], cwd=site.folder, env=environment, start_new_session=True
    ) as shell:
        try:
            code = shell.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # also whatever the page has started with &
    outputs = [log.read_text() for log in logs if log.exists()]
    assert code == 0, outputs[-1]
    for step, output in zip(steps, outputs, strict=True):
        assert "Traceback" not in output and "kernel is replaced" not in output, output
        assert first_missing(step.shown, output) is None, output


def _path_for(site):
    """Make a PATH with this environment's `python`, and a `batchline` that starts as the site's commands do."""
    folders = [str(Path(sys.executable).parent), os.environ["PATH"]]
    if site.forks:
        (folder := site.folder / "bin").mkdir()
        start = shlex.join([sys.executable, "-I", "-S", stand_in.__file__])
        command = folder / "batchline"
        command.write_text(
            f'#!/bin/sh\nexec {start} "${stand_in.FOLDER}/$$.pid" {shlex.quote(BATCHLINE)} "$@"\n'
        )
        command.chmod(0o755)
        folders.insert(0, str(folder))
    return os.pathsep.join(folders)
