"""Each real server gives our own engine's answers, but for just the cases that are listed here."""

import csv
import re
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
from batchline.workers.texts.rulers import _ask_server
from tests.support.conformance import OWN_SETTINGS, Reference, make_model, mismatches
from tests.support.engines import TRANSFORMERS_SERVE, as_gguf, llama_server, serving
from tests.support.learning import fake_embedder
from tests.support.site import read_rows

TICKETS = Path(__file__).parents[3] / "examples/tickets.csv"
SCHEMAS = ["schemas", "uniqueItems", "lookarounds"]
FORCED_TOOLS = ["required tools", "a named tool"]


def differences(reference, url, model, home, as_text=True):
    engine, fetcher = start_remote(RemoteOptions(url=url), Settings(home=home))
    with closing(engine):
        run = TimedRows(engine, fetcher.describe(str(model), JobOptions()), 300)
        return reference.differences(run, as_text)


def doctors_notes(url, home):
    """What `doctor` says of the first model that a server lists, of which nothing may be a failure."""
    findings = list(check_server(RemoteOptions(url=url), Settings(home=home), None))
    assert not any(finding.remedy for finding in findings), findings
    return {finding.subject for finding in findings if finding.is_note}


def test_transformers_serve(ranks, tiny, tmp_path):
    reference = Reference(ranks(), make_model(tmp_path / "model", tiny))
    with serving(TRANSFORMERS_SERVE, reference.folder) as url:
        found = differences(reference, url, reference.folder, tmp_path)
    alike = ["chats", "greedy rows", "seed", "top_p", "logit_bias", "max_tokens", "stop", "stop_sequences"]
    alike += ["prompts", "tools", "a developer's message", "a tool's result", "dialects"]
    # It pays no heed to a schema or a tool_choice, nor to a temperature unless the checkpoint says to sample.
    expected = dict.fromkeys([*SCHEMAS, *FORCED_TOOLS, "n", "control tokens"], "differs")
    expected["labels"] = "invalid_output"
    assert found == {case.name: "refused" for case in reference.cases if case.name not in alike} | expected


def test_llama_cpp(ranks, tiny, tmp_path):
    reference = Reference(ranks(), make_model(tmp_path / "model", tiny))
    file = as_gguf(reference.folder, tmp_path / "tiny.gguf")
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    with serving(llama_server("--threads", 1, "--ctx-size", 8192, *exact), file) as url:
        found, noted = differences(reference, url, file, tmp_path), doctors_notes(url, tmp_path)
    refused = ["best_of", "allowed_token_ids", "bad_words", "--generation-config", "min_tokens", "echo"]
    refused += ["prompt_logprobs", "truncate_prompt_tokens", "guided_regex"]
    ignored = ["stop_sequences", "control tokens", "labels", *FORCED_TOOLS]
    assert noted == {"prompts", *refused, *ignored}
    refused += [
        "stop_token_ids",
        "an early end",
        "a stop within min_tokens",
        "long bad words",
        "a scored prompt",
    ]
    refused += ["truncation_side", "rules in a schema", "bad words in a pattern", "a wide pattern"]
    spaced_freely = [*SCHEMAS, "literals", "logprobs in a schema", "a cut schema"]
    # It does not see that this chat template can think, so it turns that off and keeps to no budget.
    thinking = [case.name for case in reference.cases if "thinking" in case.name]
    thinking += ["a begun answer", "dialects", "penalties in several runs"]
    # Its penalties count the prompt's tokens, and its ignore_eos bans the end token.
    others = ["penalties", "an ignored end", "labels after a prompt"]
    differing = [*ignored, *spaced_freely, *thinking, *others]
    assert found == dict.fromkeys(refused, "refused") | dict.fromkeys(differing, "differs")


@pytest.fixture(scope="module")
def namesakes(tmp_path_factory, tiny):
    """Two files of one name, in folders of their own."""
    folder = make_model(tmp_path_factory.mktemp("namesakes") / "model", tiny)
    return [as_gguf(folder, tmp_path_factory.mktemp(name) / "model.gguf") for name in "ab"]


def ask(site, model, *more, code=0):
    rows = site.file([{"text": "Hello"}])
    job = [rows, "--model", model, "--template", "{{ text }}", "--set", "max_tokens=2"]
    return site.cli("run", *job, *more, code=code)


def test_llama_cpp_is_known_by_its_whole_path_and_its_slots(embedded, namesakes):
    held, other = namesakes
    with serving(llama_server("--threads", 1, "--ctx-size", 1024, "--parallel", 2), held) as url:
        samples = ["--set", "n=3", "--set", "temperature=1", "--set", 'guided_choice=["a", "b"]']
        [row] = read_rows(ask(embedded, held, "--engine", url, *samples).stdout)
        assert len(row["result"]["choices"]) == 3
        assert f"holds only {held}" in ask(embedded, other, "--engine", url, code=1).stderr
        engine, fetcher = start_remote(RemoteOptions(url=url), embedded.backend.settings)
        with closing(engine):
            assert _ask_server(fetcher, str(held))[1] == 512


def test_a_command_with_a_model_of_its_own_answers_for_no_other(embedded, namesakes):
    held, other = namesakes
    command = llama_server("--threads", 1, "--ctx-size", 512).replace("{model}", str(held))
    assert "holds only" in ask(embedded, other, "--engine-command", command, code=1).stderr
    assert "result" in read_rows(ask(embedded, held, "--engine-command", command).stdout)[0]


@pytest.mark.parametrize(
    ("flags", "context"),
    [("--max-model-len 512", 512), ("--context-length=4096", 4096), ("--max-model-len 2k", 2000), ("", None)],
)
def test_a_server_that_has_not_started_has_its_commands_context_and_no_embedder(tmp_path, flags, context):
    options = RemoteOptions(command=f"serve {{model}} {{port}} {flags}")
    engine, fetcher = start_remote(options, Settings(home=tmp_path))
    with closing(engine):
        assert _ask_server(fetcher, "m") == (None, context)
        assert fetcher.lacks_embedder(str(fake_embedder(tmp_path / "embedder")))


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
    found = differences(Reference(ranks(), vllm.model), vllm.url, vllm.model, tmp_path, as_text=False)
    if not vllm.log.exists():
        assert (found, doctors_notes(vllm.url, tmp_path)) == ({}, set())
        return
    received = set(re.findall(r"top_p=(\S+) top_k=(\S+) rep=(\S+)", vllm.log.read_text()))
    top_p, top_k, penalties = ({float(value) for value in column} for column in zip(*received, strict=True))
    # Only greedy rows ask for the checkpoint's settings, and vLLM drops their filters.
    assert (top_p, top_k - {-1, 0}, penalties) == ({1, 0.5, 1e-6}, {1}, {1, 0.05, 2, 1.5})
    assert vllm.log.read_text().count("rep=1.5") == 2
    ignored = ["top_k", "top_p", "min_p", "repetition_penalty"]
    assert doctors_notes(vllm.url, tmp_path) == set(ignored)
    ignored += ["penalties", "penalties in several runs", "--generation-config"]
    assert found == dict.fromkeys(ignored, "differs")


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
        job += ["--model", vllm.model, "--seed", 0, "--template", "Ticket: {{ text }}"]
        ours, theirs = (
            [[row["result"][key] for key in ("model", "choices")] for row in read_rows(done.stdout)]
            for engine in (["--device", "cpu", "--threads", 1], ["--engine", vllm.url])
            for done in [embedded.cli("run", *job, *engine)]
        )
        assert len(ours) == count and all(choice["probabilities"] for _, own in ours for choice in own)
        assert mismatches(ours, theirs) == []
    assert {model for model, _ in theirs} == {str(vllm.model), str(vllm.small)}
