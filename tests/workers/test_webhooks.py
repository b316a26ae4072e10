"""Webhooks from real workers, servers and runs, each of them alone."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.answering import Answerer, numbered
from tests.support.receiver import Receiver, allow, assert_no_secret_in
from tests.support.servers import until
from tests.support.serving import Api, batch_rows, name_models
from tests.support.site import FAKE, read_rows, sampled_rows


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.mark.parametrize("site", [pytest.param("embedded", marks=pytest.mark.long), "service"], indirect=True)
def test_a_webhook_survives_kill_9_and_holds_up_no_other_chore(site, receiver, fake_model):
    allow(site, receiver)
    site.backend.settings.shared_disk = True
    output = site.folder / "out.jsonl"
    receiver.answers, receiver.look = ["hang"], lambda: len(read_rows(output.read_text()))
    job = site.submit(sampled_rows(fake_model(), 3), output=output, notify=receiver.url)
    first = site.fake_worker()
    receiver.events(1)
    other = site.submit(numbered(1), queue="unserved", output=site.folder / "other.jsonl")
    site.client.cancel(other)
    assert site.client.wait(other, 10)["output"]["state"] == "written"
    assert site.client.status(job)["webhooks"][0]["error"] is None  # the first try is still on its way
    first.kill()
    second = site.fake_worker()
    until(lambda: site.client.status(job)["webhooks"][0]["state"] == "sent")
    assert receiver.heard() == [("batch.completed", job)] * 2
    assert receiver.posts[0].body == receiver.posts[1].body
    assert [post.seen for post in receiver.posts] == [3, 3]
    assert_no_secret_in(first.output(), second.output())


def test_run_alone_tells_once_its_results_are_written_even_after_a_crash(embedded, receiver, fake_model):
    allow(embedded, receiver)
    output = embedded.folder / "out.jsonl"
    receiver.answers, receiver.look = [500], output.exists
    command = ["run", embedded.file(sampled_rows(fake_model(), 2)), "-o", output, "--device", "cpu"]
    left = embedded.submit(numbered(1), notify=receiver.url)
    embedded.cli(*command, faults=FAKE | {"while_writing": True}, code=-signal.SIGKILL)
    done = embedded.cli(*command, "--notify", receiver.url, faults=FAKE)
    [job] = (status["id"] for status in embedded.client.list("finished"))
    assert f"Resuming {job}" in done.stderr
    assert receiver.heard() == [("batch.completed", job)] * 2
    assert [post.seen for post in receiver.posts] == [True, True]
    said = embedded.cli("status", job).stdout
    assert (
        f"Webhook: batch.completed {receiver.events()[0].id} to http://{receiver.host} (sent, 2 tries)"
        in said
    )
    assert_no_secret_in(done.stderr, said, json.dumps(embedded.client.list()))

    embedded.client.cancel(left)
    embedded.cli(*command, "--notify", receiver.url, faults=FAKE | {"results_damaged": True}, code=1)
    unwritten = embedded.client.list()[0]["id"]
    assert set(receiver.heard()[2:]) == {("batch.cancelled", left), ("batch.failed", unwritten)}


def test_a_server_alone_tells_of_its_batches_as_it_shows_them(embedded, receiver, fake_model):
    allow(embedded, receiver)
    name_models(embedded, fake=fake_model())
    api = Api(embedded, "--notify", receiver.url)
    invalid = api.batch(["not a row"])
    all_errors = api.batch(batch_rows(2, "fake"))
    Answerer(embedded.backend).drain(fail=lambda _: True)
    cancelled = api.batch(batch_rows(2, "fake"))
    api.openai.batches.cancel(cancelled.id)
    expected = {
        ("batch.failed", invalid.id),
        ("batch.completed", all_errors.id),
        ("batch.cancelled", cancelled.id),
    }
    assert set(receiver.heard(3)) == expected
    assert {(f"batch.{batch.status}", batch.id) for batch in api.openai.batches.list()} == expected
    assert_no_secret_in(api.process.output(), api.call("GET", "/v1/batches"))

    embedded.fake_worker()
    embedded.await_idle()
    direct = {"model": "fake", "prompt": "a"}
    assert api.call("POST", "/v1/completions", direct, **{"Content-Type": "application/json"})[0] == 200
    last = api.batch(batch_rows(1, "fake"))
    assert receiver.heard(4)[3:] == [("batch.completed", last.id)]


def test_the_commands_take_the_flag_and_refuse_a_host_that_is_not_listed(embedded, receiver):
    path = embedded.file(numbered(1))
    for command in (["run", path], ["serve", "--port", 0]):
        said = embedded.cli(*command, "--notify", receiver.url, code=2, faults=FAKE).stderr
        assert "is not in the setting webhook_hosts" in said
        assert_no_secret_in(said)
    allow(embedded, receiver)
    job = embedded.cli("submit", path, "--notify", receiver.url).stdout.strip()
    assert embedded.client.status(job)["notify"] == f"http://{receiver.host}"
    embedded.cli(
        "schedule", "add", "s", "none.jsonl", "--cron", "@yearly", "--no-check", "--notify", receiver.url
    )
    embedded.client.run_schedule("s")
    assert "1 webhook due" in embedded.cli("schedule", "list", env={"COLUMNS": "400"}).stdout


def test_a_programs_run_sends_its_webhook_before_it_returns(embedded, receiver, fake_model):
    allow(embedded, receiver)
    program = (
        "import sys; from batchline.jobs import Client\n"
        "Client().run([{'a': 'b'}], template='{{ a }}', model=sys.argv[1], notify=sys.argv[2], device='cpu')"
    )
    command = [sys.executable, "-P", "-c", program, fake_model(), receiver.url]
    subprocess.run(command, env=embedded.environment_with(FAKE, {}), check=True, timeout=120)
    assert receiver.heard() == [("batch.completed", embedded.client.list()[0]["id"])]
