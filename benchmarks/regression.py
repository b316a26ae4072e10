"""Two installations of batchline on one job. The later must give the same tokens as the earlier."""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from os import environ
from pathlib import Path

from tests.support.ranks import SMOL
from tests.support.site import BATCHLINE, read_rows

from .measuring import Run, compute_seconds, interleaved, machine


def run(command: str, arguments: list[str], answers: set[str]) -> Run:
    """In a home of its own. Adds the job's choices to `answers`."""
    with tempfile.TemporaryDirectory() as home:
        call = partial(subprocess.check_output, env=environ | {"BATCHLINE_HOME": home}, text=True)
        results = read_rows(call([command, "run", *arguments], stderr=subprocess.DEVNULL))
        [status] = json.loads(call([command, "list", "--json"]))
    answers.add(json.dumps([row["result"]["choices"] for row in results]))
    return Run(compute_seconds(status), 0, status["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a JSONL file of GSM8K problems")
    parser.add_argument("earlier", help="the earlier installation's `batchline` command")
    parser.add_argument("later", nargs="?", default=BATCHLINE, help="the later one's, if not this one's")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    arguments = [str(given.gsm8k), "--model", SMOL, "--system", "", "--template", "{{ question }}"]
    arguments += ["--set", "max_tokens=64", "--set", "temperature=0", "--pipeline", "2", "--device", "cpu"]
    answers: set[str] = set()
    commands = {"earlier": given.earlier, "later": given.later}
    contenders = {name: partial(run, command, arguments, answers) for name, command in commands.items()}
    print(machine())
    interleaved(contenders, 1)  # not counted, since either may have kernels to compile
    runs = interleaved(contenders, given.runs)
    if len(answers) > 1 or runs["earlier"].tokens["completion"] != runs["later"].tokens["completion"]:
        raise SystemExit("the answers differ")
    share = runs["earlier"].seconds / runs["later"].seconds
    print(
        f"the same {runs['later'].tokens['completion']:,} tokens, at {share:.1%} of the earlier one's speed"
    )


if __name__ == "__main__":
    main()
