"""Each real server gives our own engine's answers, but for just the cases that are listed here."""

import csv
import shlex
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.settings import Settings
from batchline.workers.checking.server_check import TimedRows, check_server
from batchline.workers.remote.options import RemoteOptions
from batchline.workers.remote.starting import start_remote
from tests.support.conformance import OWN_SETTINGS, Reference, leaves, make_model
from tests.support.engines import TRANSFORMERS_SERVE, as_gguf, llama_server, serving
from tests.support.site import read_rows

TICKETS = Path(__file__).parents[3] / "examples/tickets.csv"
REFUSED = "unsupported_parameter"


def differences(reference, url, model, home, as_text=True):
    """Compare a server with our own engine, and see that `doctor` notes nothing that the comparison does not."""
    options, settings = RemoteOptions(url=url), Settings(home=home)
    engine, fetcher = start_remote(options, settings)
    with closing(engine):
        found = reference.differences(
            TimedRows(engine, fetcher.describe(str(model), JobOptions()), 300), as_text
        )
    findings = list(check_server(options, settings, str(model)))
    print(*findings, sep="\n")
    assert not any(finding.remedy for finding in findings)
    noted = {finding.subject for finding in findings if finding.is_note}
    assert noted - {"prompts"} <= found.keys()
    return found, noted


def test_transformers_serve(ranks, tiny, tmp_path):
    model = make_model(tmp_path / "model", tiny)
    with serving(TRANSFORMERS_SERVE, model) as url:
        found, noted = differences(Reference(ranks(), model), url, model, tmp_path)
    assert found == {}


def test_llama_cpp(ranks, tiny, tmp_path):
    model = make_model(tmp_path / "model", tiny)
    file = as_gguf(model, tmp_path / "tiny.gguf")
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    with serving(llama_server("--threads", 1, "--ctx-size", 8192, *exact), file) as url:
        found, noted = differences(Reference(ranks(), model), url, file, tmp_path)
    assert found == {}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, tiny):
    """One server for a checkpoint with settings of its own, under two names. It caps each answer at 20 tokens."""
    if not shutil.which("vllm"):
        pytest.skip("there is no vllm on PATH")
    folder = tmp_path_factory.mktemp("vllm")
    model, small = (make_model(folder / name, tiny, **OWN_SETTINGS) for name in ("large", "small"))
    flags = ["--dtype", "float32", "--served-model-name", str(model), str(small)]
    flags += ["--override-generation-config", '{"max_new_tokens": 20}']
    with pytest.MonkeyPatch.context() as patch:
        # A build for machines with no GPU ignores filters and penalties, and lists them here.
        patch.setenv("PARAMETERS_LOG", str(folder / "parameters.log"))
        with serving(f"vllm serve {{model}} --port {{port}} {shlex.join(flags)}", model) as url:
            yield SimpleNamespace(url=url, model=model, small=small, log=folder / "parameters.log")


@pytest.mark.long
def test_vllm(ranks, vllm, tmp_path):
    found, noted = differences(Reference(ranks(), vllm.model), vllm.url, vllm.model, tmp_path, as_text=False)
    assert "prompts" not in noted
    if not vllm.log.exists():
        assert found == {}
        return
    ignored = ["top_k", "top_p", "min_p", "repetition_penalty", "penalties", "penalties in several runs"]
    assert found == dict.fromkeys([*ignored, "--generation-config", "the checkpoint's settings"], "differs")
    received = {line.rpartition(" max=")[0] for line in vllm.log.read_text().splitlines()}
    print(*received, sep="\n")
    assert received == set()


@pytest.mark.long
def test_tasks_calibrations_and_cascades_on_vllm(embedded, vllm):
    task = embedded.folder / "task.toml"
    questions = {"plain": "", "blank": 'calibrate = "blank"', "fitted": 'calibrate = "gold"'}
    labels = 'ask = "What is it about?"\nlabels = ["card", "transfer", "login"]'
    task.write_text("".join(f"[questions.{name}]\n{labels}\n{how}\n" for name, how in questions.items()))
    tickets = list(csv.DictReader(TICKETS.read_text().splitlines()))
    many = embedded.file([{"text": f"{at}. {one['text']}"} for at in range(15) for one in tickets])
    cascade = ["--labels", "card,transfer,login", "--cascade", vllm.small, "--agreement", 0.8]
    for job, count in (([TICKETS, "--task", task], 12), ([many, *cascade], 180)):
        job += ["--model", vllm.model, "--template", "Ticket: {{ text }}"]
        ours, theirs = (
            [[row["result"][key] for key in ("model", "choices")] for row in read_rows(done.stdout)]
            for engine in (["--device", "cpu", "--threads", 1], ["--engine", vllm.url])
            for done in [embedded.cli("run", *job, *engine)]
        )
        assert len(ours) == count and all(choice["probabilities"] for _, own in ours for choice in own)
        assert dict(leaves(theirs)) == pytest.approx(dict(leaves(ours)), abs=0.001)
    assert {model for model, _ in theirs} == {str(vllm.model), str(vllm.small)}
