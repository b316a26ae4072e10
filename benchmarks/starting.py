"""How long `run` takes to answer one row, on a machine's first run and on later ones, beside plain transformers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site

from .measuring import Run, choose, ratios

PROMPT = "The capital of France is"
TOKENS = 4
PEER = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
prompt = AutoTokenizer.from_pretrained({SMOL!r})({PROMPT!r}, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype="float32")
model.generate(**prompt, min_new_tokens={TOKENS}, max_new_tokens={TOKENS})
"""


def timed(action: Callable[[], object]) -> Run:
    began = time.perf_counter()
    action()
    return Run(time.perf_counter() - began, 0, {"completion": TOKENS})


def first_result(runs: int) -> None:
    """From the command to its exit, with the model on disk."""
    checkpoint(SMOL)
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        path = site.file([{"prompt": PROMPT, "model": SMOL, "max_tokens": TOKENS, "ignore_eos": True}])

        def later_run() -> None:
            site.cli("run", path, "--device", "cpu")

        def first_run() -> None:
            with tempfile.TemporaryDirectory() as empty:
                new = {"NUMBA_CACHE_DIR": empty, "BATCHLINE_HOME": f"{empty}/home"}
                if "compiling" not in site.cli("run", path, "--device", "cpu", env=new).stderr:
                    raise SystemExit("the first run did not compile")

        def peer() -> None:
            subprocess.run([sys.executable, "-P", "-c", PEER], check=True, capture_output=True)

        later_run()
        contenders = {"transformers": peer, "a later run": later_run, "a first run": first_run}
        ratios({name: lambda action=action: timed(action) for name, action in contenders.items()}, runs)


if __name__ == "__main__":
    choose(__doc__, [first_result])
