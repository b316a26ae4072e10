"""A stage takes the first back end that supports a shape and passes its check, for each part of a layer."""

import sys
from types import SimpleNamespace

import pytest

from batchline.models.errors import WorkerLacks
from batchline.models.kernels import backends
from batchline.models.kernels.checking import check_kernels, try_backends
from batchline.models.kernels.cpu.matmul.linear import PackedLinear
from batchline.models.operations import BLOCKS, MatrixShape, Operation, Use
from batchline.models.precision import Precision
from tests.support.adapters import write_adapter
from tests.support.kernels import CPU, PLAIN, OneRank, merged, whole_stage
from tests.support.reference import assert_all_greedy, varied_requests

REQUESTS = varied_requests(4, longest=40, max_tokens=4)


class Narrow(PackedLinear):
    """It takes only the tiny Llama's down projection."""

    @classmethod
    def supports(cls, shape, kernels):
        return shape.inputs == 88 and kernels.numbers == "float32"


class Wrong(Narrow):
    def into(self, x, *given, **options):
        return super().into(x * 1.01, *given, **options)


@pytest.fixture
def put_first(monkeypatch):
    """Add a linear back end from this file, as a line at the top of the list would."""
    module = SimpleNamespace(Narrow=Narrow, Wrong=Wrong)
    monkeypatch.setitem(sys.modules, "batchline.models.kernels.cpu.added", module)

    def put(name, path):
        listed = {name: path} | backends.BACKENDS[Operation.LINEAR]
        monkeypatch.setitem(backends.BACKENDS, Operation.LINEAR, listed)

    check_kernels.cache_clear()
    yield put
    check_kernels.cache_clear()


def linear_backends(rank):
    """By the number of inputs."""
    made = rank.stage.kernels.made.items()
    return {(use.shape.inputs, backend.name) for use, backend in made if use.operation is Operation.LINEAR}


def test_a_new_back_end_runs_for_the_shapes_that_it_supports(rank, tiny, put_first):
    put_first("narrow", "cpu.added.Narrow")
    assert_all_greedy(tiny(), REQUESTS, rank.run(tiny(), REQUESTS))
    assert linear_backends(rank) == {(88, "narrow"), (48, "Numba linear")}


@pytest.mark.parametrize("path", ["cpu.added.Wrong", "cpu.absent.Linear"])
def test_one_that_is_wrong_or_does_not_import_gives_way_to_the_next(rank, tiny, put_first, path):
    put_first("broken", path)
    assert_all_greedy(tiny(), REQUESTS, rank.run(tiny(), REQUESTS, faults={"broken"}))
    assert linear_backends(rank) == {(88, "Numba linear"), (48, "Numba linear")}
    assert {"Numba attention block", "Numba MLP block"} <= rank.backends


def test_the_next_back_end_is_checked_too(put_first):
    put_first("second", "cpu.added.Wrong")
    put_first("first", "cpu.added.Wrong")
    verdicts = try_backends(
        CPU, Precision("float32"), frozenset([Use(Operation.LINEAR, MatrixShape(48, 88))])
    )
    assert {name: bool(fault) for name, fault in verdicts.items()} == {
        "first": True,
        "second": True,
        "Numba linear": False,
    }


@pytest.mark.parametrize("unfused", BLOCKS)
def test_each_block_is_fused_without_the_other_and_takes_adapters(tiny, tmp_path, unfused):
    base = tiny("qwen3")
    adapter = write_adapter(tmp_path / "adapter", base)
    rank = OneRank(CPU.with_plain([unfused]))
    assert_all_greedy(merged(base, adapter), REQUESTS, rank.run(base, REQUESTS, adapter, max_batch_tokens=24))
    expected = {f"{'plain' if block is unfused else 'Numba'} {block}" for block in BLOCKS}
    assert {name for name in rank.backends if name.endswith("block")} == expected


def test_a_wrong_kernel_for_adapters_gives_way_unless_a_block_is_built_on_it(
    tiny, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("batchline.models.kernels.cpu.low_rank.LowRank.add_to", lambda *_: None)
    base = tiny("qwen3")
    adapter = write_adapter(tmp_path / "adapter", base)
    rank = OneRank(CPU.with_plain(["Numba linear"]))
    assert_all_greedy(merged(base, adapter), REQUESTS, rank.run(base, REQUESTS, adapter))
    assert "plain low rank" in rank.backends and "Numba low rank kernel is replaced" in caplog.text
    fused = whole_stage(base)
    for number in (1, 2):
        with pytest.raises(WorkerLacks, match="wrong results"):
            fused.adapters.add(number, [], [])


def test_every_operation_ends_with_a_plain_back_end_that_supports_anything():
    lists, faults = backends.load_backends(PLAIN)
    assert not faults and list(lists) == list(Operation)
    for operation, [backend] in lists.items():
        assert backend.is_plain and backend.kernel.supports(None, None)
        assert backend.name == list(backends.BACKENDS[operation])[-1]
