"""`doctor --engine` names what is wrong with a server, and what it does differently."""

import pytest

from batchline.jobs.settings import Settings
from batchline.workers.checking import server_check
from batchline.workers.remote.options import RemoteOptions
from tests.support import scripted_server
from tests.support.scripted_server import ScriptedServer, text_of

REFUSAL = 401, {"error": {"message": "Incorrect API key: hunter2"}}


@pytest.fixture
def server():
    running = ScriptedServer()
    yield running
    running.stop()


@pytest.fixture
def check(server, tmp_path):
    options = RemoteOptions(url=server.url, key="hunter2")
    return lambda model=None: list(server_check.check_server(options, Settings(home=tmp_path), model))


def lists(monkeypatch, *answer):
    monkeypatch.setattr(scripted_server._Handler, "do_GET", lambda self: self._answer(*answer))


def test_a_wrong_key_is_named_and_not_shown_whichever_route_refuses_it(server, check, monkeypatch):
    server.script = lambda _: REFUSAL
    by_rows = check("m")[-1]
    lists(monkeypatch, *REFUSAL)
    [by_list] = check()
    assert "refuses the key" in by_list.detail and "Check engine_api_key" in by_rows.detail
    assert all(one.verdict == "FAILED" and "hunter2" not in one.detail for one in (by_rows, by_list))


def test_a_url_with_no_list_of_models_fails_unless_a_model_answers_there(check, monkeypatch):
    lists(monkeypatch, 404, {})
    assert [one.verdict for one in check()] == ["FAILED"]
    assert "FAILED" not in [one.verdict for one in check("m")]


def test_what_a_server_ignores_is_noted_for_the_first_model_that_it_lists(server, check, monkeypatch):
    lists(monkeypatch, 200, {"data": [{"id": "first", "owned_by": "a"}, {"id": "second", "owned_by": "b"}]})
    findings = check()
    noted = {one.subject for one in findings if one.is_note}
    assert {"logit_bias", "repetition_penalty", "n", "schemas", "control tokens"} <= noted
    assert not {"top_k", "stop", "seed"} & noted and not any(one.remedy for one in findings)
    assert {body["model"] for _, body, _ in server.calls} == {"first"}


def test_a_model_that_only_embeds_passes_and_one_that_does_nothing_fails(server, check):
    def embed(body):
        return (200, {"data": [{"embedding": [1.0]}]}) if "input" in body else (400, {"error": "no"})

    server.script = embed
    assert (last := check("m")[-1]).verdict == "note" and "m embeds" in last.detail
    server.script = lambda _: (400, {"error": "no"})
    assert check("m")[-1].verdict == "FAILED"


def test_rows_that_take_too_long_are_listed_and_not_judged(server, check, monkeypatch):
    monkeypatch.setattr(server_check, "ROWS_SECONDS", 2)
    server.script = lambda body: (429, {}, {"Retry-After": 60}) if "<|end|>" in text_of(body) else None
    [late] = [one for one in check("m") if "not answered within" in one.detail]
    assert "control tokens" in late.detail and late.verdict == "note"
