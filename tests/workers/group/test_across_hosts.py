"""Groups that span hosts, with network namespaces as the hosts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chaos import GroupTrial
from tests.support.hosts import Hosts
from tests.support.requests import request_of
from tests.support.servers import until
from tests.support.site import FAKE, FAULTS, read_rows, sampled_rows, texts

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "It was a cold day, and the harbour was empty. " * 4,
]


def greedy_rows(model):
    return [{"prompt": prompt, "model": str(model), "max_tokens": 12, "temperature": 0} for prompt in PROMPTS]


def on_one_rank(ranks, model):
    results = ranks(1).run(model, [request_of(prompts=[prompt], max_tokens=12) for prompt in PROMPTS])
    return [(prompt, result["choices"][0]["text"]) for prompt, result in zip(PROMPTS, results, strict=True)]


def test_three_hosts_give_one_ranks_tokens(embedded, ranks, tiny):
    with Hosts(embedded) as hosts:
        members = [
            hosts.worker("--pipeline", 3, "--layers", "0:2"),
            hosts.worker("--pipeline", 3, "--max-layers", 1),
        ]
        until(lambda: "needs 1 more of its 3 ranks" in hosts.entry(members[0]).get("activity", ""))
        assert "needs 1 more of its 3 ranks" in embedded.cli("workers").stdout
        members.append(hosts.worker("--pipeline", 3, "--layers", "3:"))
        for model in (tiny(), tiny(num_hidden_layers=12)):
            assert texts(embedded.finish(embedded.submit(greedy_rows(model)))) == on_one_rank(ranks, model)
        until(lambda: [hosts.entry(one)["layers"] for one in members] == [[[0, 2]], [[2, 3]], [[3, 12]]])
        assert [hosts.entry(one)["role"] for one in members] == ["leader", "member", "member"]
        assert all(hosts.entry(one)["speeds"][0] > 0 for one in members)
        assert "3:12" in embedded.cli("workers").stdout
        for member in members:
            embedded.stop(member)


def survive(site, model, faults, **options):
    with Hosts(site) as hosts:
        trial = GroupTrial(site, model, hosts, **options)
        trial.submit()
        for _ in range(3):
            trial.start_worker()
        for fault, role in faults:
            getattr(trial, fault)(role)
        trial.check()


EVERY_KIND = [("kill", "member"), ("kill", "leader"), ("cut", "leader"), ("freeze", "member")]


@pytest.mark.long
def test_a_spare_replaces_any_member(service, fake_model):
    survive(service, fake_model(), EVERY_KIND, fake=True)


@pytest.mark.parametrize("role", ["member", pytest.param("leader", marks=pytest.mark.long)])
def test_a_member_that_reaches_only_the_database_is_replaced(embedded, tiny, role):
    """Only real ranks can notice this, by each other's silence."""
    survive(embedded, tiny(), [("cut", role)], rows=250)


@pytest.mark.long
def test_every_fault_of_members_with_real_ranks(service, tiny):
    survive(service, tiny(), [*EVERY_KIND, ("cut", "member"), ("freeze", "leader")])


@pytest.mark.long
def test_members_that_differ_are_refused(embedded, tiny, tmp_path):
    # An installation of another version, as far as anyone asks.
    (metadata := tmp_path / "other" / "batchline-9.9.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: batchline\nVersion: 9.9\n")
    path = os.pathsep.join(filter(None, [str(metadata.parent), FAULTS, os.environ.get("PYTHONPATH")]))
    model, flags = shutil.copytree(tiny(), tmp_path / "model"), ("--pipeline", 2, "--throughput", 100)
    with Hosts(embedded) as hosts:
        hosts.worker(*flags, "--layers", "0:2")
        # This host has other weights at the same path.
        host, mount = hosts.add(), f'mount --bind {tiny(seed=1)} {model} && exec "$@"'
        host.prefix = [*host.prefix, "unshare", "--mount", "sh", "-c", mount, "sh"]
        odd = hosts.worker(*flags, host=host)
        job = embedded.submit(greedy_rows(model))
        until(lambda: "differ from the leader's" in (embedded.client.status(job)["waiting"] or ""))
        newer = hosts.worker(*flags, env={"PYTHONPATH": path}, faults=FAKE)
        until(lambda: "its batchline is 9.9" in hosts.entry(newer).get("activity", ""))
        assert not embedded.saved(job)
        hosts.worker(*flags)
        assert len(embedded.finish(job)) == len(PROMPTS)
        until(lambda: hosts.entry(odd)["role"] == "refused")


@pytest.mark.long
def test_stated_speeds_place_layers_and_real_ones_move_them(embedded, tiny):
    rows = sampled_rows(tiny(num_hidden_layers=12), 1500, max_tokens=4)
    flags = ("--group", "pair", "--pipeline", 2, "--max-batch-tokens", 96)
    leader = embedded.worker(*flags, "--throughput", 1)
    until(lambda: "needs 1 more" in leader.output())
    embedded.worker(*flags, "--throughput", 11, faults={"slow_layer": 0.003})
    job = embedded.submit(rows, seed=1)
    results = embedded.finish(job)
    splits = [line.rpartition("layers ")[2] for line in leader.output().splitlines() if " loaded " in line]
    assert splits[0] == "0:1, 1:12"
    assert int(splits[-1].partition(",")[0].partition(":")[2]) >= 4
    assert texts(embedded.finish(embedded.submit(rows[:100], seed=1))) == texts(results[:100])


def test_a_speed_is_measured_once(embedded):
    def speeds(*flags):
        worker = embedded.fake_worker("--group", "solo", *flags)
        embedded.await_idle()
        [entry] = embedded.client.workers()
        embedded.stop(worker)
        return entry["speeds"]

    assert speeds()[0] > 0
    [note] = (embedded.folder / "home" / "speeds").iterdir()
    note.write_text("[0.125]")
    assert speeds() == [0.125]
    measured = speeds("--throughput", "eval")
    assert measured != [0.125]
    assert json.loads(note.read_text()) == measured


@pytest.mark.long
def test_torchrun_launches_the_ranks(embedded, ranks, tiny):
    programs = Path(sys.executable).parent
    launch = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "--no-python"]
    run = ["run", embedded.file(greedy_rows(tiny())), "-o", "out.jsonl", "--device", "cpu"]
    with Hosts(embedded) as hosts:  # torchrun's own store listens on every interface
        command = [*hosts.add().prefix, programs / "torchrun", *launch, programs / "batchline", *run]
        subprocess.run(command, env=embedded.environment, cwd=embedded.folder, check=True, timeout=120)
    assert texts(read_rows((embedded.folder / "out.jsonl").read_text())) == on_one_rank(ranks, tiny())
    assert len(embedded.client.list()) == 1
