"""How long `run` takes to answer one row, on a machine's first run and on later ones, beside plain transformers."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Process

from ..measuring import Run, interleaved, new_site, peak_memory
from ..tables import Plan, Table, times

PROMPT = "The capital of France is"
TOKENS = 4
SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
prompt = AutoTokenizer.from_pretrained({SMOL!r})({PROMPT!r}, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype="float32")
model.generate(**prompt, min_new_tokens={TOKENS}, max_new_tokens={TOKENS})
"""
SAMPLE_SECONDS = 0.25


def prepare() -> None:
    checkpoint(SMOL)


def timed(start: Callable[[], Process], must_say: str = "") -> Run:
    """Time a command until it exits."""
    began = time.perf_counter()
    process = start()
    peak = peak_memory(process, SAMPLE_SECONDS)
    seconds = time.perf_counter() - began
    if process.returncode or must_say not in process.output():
        raise SystemExit(f"it failed, or did not say {must_say!r}:\n{process.output()}")
    return Run(seconds, peak, {})


def measure(plan: Plan) -> Table:
    with new_site() as site, tempfile.TemporaryDirectory() as empty:
        file = site.file([{"prompt": PROMPT, "model": SMOL, "max_tokens": TOKENS, "ignore_eos": True}])
        # Neither side asks the hub for news of the model, which would time the network.
        offline = {"HF_HUB_OFFLINE": "1"}
        new_machine = offline | {"NUMBA_CACHE_DIR": f"{empty}/cache", "BATCHLINE_HOME": f"{empty}/home"}
        run = partial(site.start, "run", file, "--device", "cpu", env=new_machine)
        script = partial(
            Process,
            [sys.executable, "-P", "-c", SCRIPT],
            site.folder / "script.log",
            env=site.environment | offline,
        )
        first = timed(run, must_say="compiling")
        later, peer = interleaved(
            {"batchline": partial(timed, run), "transformers": partial(timed, script)}, plan.runs
        ).values()
    runs = {
        "A transformers script": peer,
        "`batchline run`": later,
        "Its first run, which compiles kernels": first,
    }
    lines = [
        [name, f"{one.seconds:.1f}", times(one.seconds / peer.seconds), f"{one.peak / 1e6:,.0f}"]
        for name, one in runs.items()
    ]
    return Table(["Command", "Seconds", "Against the script's time", "Peak memory, MB"], lines)
