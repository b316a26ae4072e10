"""How many threads and replicas a machine gets, and where they run. Each machine is a made-up /sys and /proc."""

import os

import pytest
import torch

from batchline.engine.options import EngineOptions
from batchline.models.hardware import devices, processor
from batchline.workers.group.replicas import automatic_replicas

pytestmark = pytest.mark.quick


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Each core has two hyperthreads, numbered as Linux does."""

    def make(nodes, cores, allowed=None, files=()):
        total = nodes * cores
        texts = dict(files)
        for node in range(nodes):
            spans = (f"{first}-{first + cores - 1}" for first in (node * cores, total + node * cores))
            texts[f"sys/devices/system/node/node{node}/cpulist"] = ",".join(spans)
        texts[f"sys/devices/system/node/node{nodes}/cpulist"] = ""  # it has only memory
        for cpu in range(2 * total):
            siblings = f"{cpu % total},{cpu % total + total}"
            texts[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(processor, "ROOT", tmp_path)
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda _: set(allowed or range(2 * total)), raising=False
        )
        processor._flags.cache_clear()

    yield make
    processor._flags.cache_clear()


def version_2(own, parent="max 100000"):
    return {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/cpu.max": own,
        "sys/fs/cgroup/a/cpu.max": parent,
    }


def version_1(quota):
    """As in a container, which sees its own group at the top."""
    folder = "sys/fs/cgroup/cpu,cpuacct"
    groups = "5:cpuset:/docker/x\n4:cpu,cpuacct:/docker/x"
    return {
        "proc/self/cgroup": groups,
        f"{folder}/cpu.cfs_quota_us": quota,
        f"{folder}/cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("shape", "cores", "replicas"),
    [
        ((1, 1), 2, 1),
        ((1, 16), 16, 1),
        ((1, 32), 32, 2),
        ((2, 12), 24, 2),
        ((2, 96), 192, 12),
        ((4, 24), 96, 8),
        ((2, 32, [*range(8), *range(64, 72)]), 8, 1),
        ((2, 32, None, version_2("max 100000")), 64, 4),
        ((2, 32, None, version_2("450000 100000")), 4, 1),
        ((2, 32, None, version_2("max 100000", "2000000 100000")), 20, 2),
        ((2, 32, None, version_2("20000 100000")), 1, 1),
        ((2, 32, None, version_1(300000)), 3, 1),
        ((2, 32, None, version_1(-1)), 64, 4),
    ],
    ids=lambda value: str(value)[:40],
)
def test_cores_and_replicas_follow_the_machine_and_its_quota(machine, shape, cores, replicas):
    machine(*shape)
    assert (processor.usable_cores(), automatic_replicas(EngineOptions("cpu"))) == (cores, replicas)


@pytest.mark.parametrize(
    "given", [{"threads": 64}, {"pipeline": 2}, {"tensor": 2}, {"kv_cache": 1}, {"device": "cuda"}], ids=str
)
def test_options_that_divide_the_machine_keep_one_replica(machine, given):
    machine(2, 32)
    assert automatic_replicas(EngineOptions(**{"device": "cpu"} | given)) == 1


def test_ranks_that_divide_evenly_each_stay_on_one_node(machine, monkeypatch):
    machine(2, 8)
    pinned, threads = [], []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(min(cpus)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    for rank in range(4):
        devices.open_device("cpu", None, rank, 4, plain=True)
    assert (pinned, threads) == ([0, 0, 8, 8], [4] * 4)
    for own, ranks in ((None, 1), (None, 3), (32, 2)):
        devices.open_device("cpu", own, 0, ranks, plain=True)
    assert len(pinned) == 4


@pytest.mark.parametrize(
    ("flags", "fastest"),
    [("avx2 avx512f", "float32"), ("avx512f avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")],
)
def test_fastest_is_bfloat16_only_where_a_processor_multiplies_it(machine, flags, fastest):
    machine(1, 2, files={"proc/cpuinfo": f"processor : 0\nflags : fpu {flags}\n"})
    found = [EngineOptions(dtype=dtype).precision("cpu", "bfloat16").dtype for dtype in ("fastest", "auto")]
    assert found == [fastest, "float32"]


def test_fastest_is_16_bits_on_a_gpu():
    precision = EngineOptions(dtype="fastest").precision
    found = [
        precision("cuda", "float32"),
        precision("cuda", "float16"),
        precision("cuda", None, capability=75),
    ]
    assert [one.dtype for one in found] == ["bfloat16", "float16", "float16"]
