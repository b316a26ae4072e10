"""A night's work with real workers."""

import json
import shutil
import time

from sqlalchemy import update

from batchline.storage.tables import schedules
from tests.support.servers import until
from tests.support.site import read_rows, sampled_rows, texts, write_rows
from tests.support.tiny import make_tiny


def test_two_workers_fire_a_tick_once_and_cron_lines_are_safe_to_repeat(service, fake_model):
    s3, root = service.servers.s3_client(), service.backend.settings.store_url + "-data"
    prefix = root.removeprefix("s3://tests/")
    (service.folder / "in").mkdir()
    for name in "ab":
        path = write_rows(service.folder / f"in/{name}.jsonl", sampled_rows(fake_model(), 3))
        s3.put_object(Bucket="tests", Key=f"{prefix}/in/{name}.jsonl", Body=path.read_bytes())
    service.cli(
        "schedule",
        "add",
        "nightly",
        f"{root}/in/*.jsonl",
        "--cron",
        "@yearly",
        "--output",
        f"{root}/out/{{name}}.jsonl",
        "--seed",
        1,
    )
    service.fake_worker()
    service.fake_worker()
    service.await_idle(2)
    with service.backend.database.write() as connection:
        connection.execute(update(schedules).values(next_at=time.time() + 1))
    for submitted in until(
        lambda: [job for tick in service.client.schedules()[0]["ticks"] for job in tick["jobs"]]
    ):
        service.finish(submitted)
    assert (len(service.client.schedules()[0]["ticks"]), len(service.client.list())) == (1, 2)
    scheduled = read_rows(s3.get_object(Bucket="tests", Key=f"{prefix}/out/b.jsonl")["Body"].read().decode())

    line = ["submit", "in/*.jsonl", "--output", "out/{name}.jsonl", "--key", "tonight", "--seed", 1, "--wait"]
    first, second = service.cli(*line), service.cli(*line)
    assert (first.stdout, first.stderr, len(service.client.list())) == (second.stdout, "", 4)
    assert texts(read_rows((service.folder / "out/b.jsonl").read_text())) == texts(scheduled)
    assert "would both go to" in service.cli("submit", "in", "--output", "out.jsonl", code=2).stderr


def test_check_foretells_a_run_and_an_unchanged_run_loads_no_weights(embedded, tiny):
    model = shutil.copytree(tiny(), embedded.folder / "model")
    shared = "The quick brown fox jumps over the lazy dog. " * 4
    good = [
        {"messages": [{"role": "user", "content": f"{shared}{index}"}], "max_tokens": 4}
        for index in range(20)
    ]
    path = embedded.file([*good[:10], "{", "{", {"prompt": [5] * 600}, *good[10:], {"prompt": [5] * 700}])
    options = [path, "--model", model, "--reuse"]
    before = json.loads(embedded.cli("check", *options, "--json", code=3).stdout)
    assert before["rows"] == {
        "total": 24,
        "runnable": 20,
        "bad": 4,
        "over_context": 2,
        "reused": 0,
        "skipped": 0,
    }
    assert [problem["lines"] for problem in before["problems"]] == [[[11, 12]], [[13, 13], [24, 24]]]
    assert before["first_prompt"] == {"file": None, "line": 1, "text": f"<s>[user] {shared}0\n[assistant]"}
    assert (before["seconds"], embedded.client.list()) == (None, [])

    embedded.worker()
    jobs = [embedded.cli("submit", *options, "--wait", code=3).stdout.strip()]
    tokens = embedded.client.status(jobs[0])["tokens"]
    assert before["tokens"]["prompt"] == tokens["prompt"]
    assert 0 <= tokens["cached"] - before["tokens"]["shared"] < 20 * 16  # check counts only whole pages
    shown = embedded.cli("check", embedded.file([*good, {"prompt": "new"}]), *options[1:]).stdout
    assert "21 of 21 can run; 0 are over the context; 20 would be reused" in shown
    assert "by earlier runs" in shown

    again = embedded.cli("run", embedded.file(good[::-1]), *options[1:], "--queue", "own")
    status = embedded.client.list()[0]
    assert [event["status"] for event in status["history"]] == ["queued", "initialized", "finished"]
    assert status["rows"]["reused"] == 20
    first = [row["result"]["choices"] for row in embedded.finish(jobs[0]) if "result" in row]
    assert [row["result"]["choices"] for row in read_rows(again.stdout)] == first[::-1]

    make_tiny(model, seed=1)
    embedded.finish(changed := embedded.submit(good, model=str(model), reuse=True))
    assert embedded.client.status(changed)["rows"]["reused"] == 0
