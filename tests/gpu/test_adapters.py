"""LoRA adapters on the GPU path. The reference has each adapter merged into its base, so PEFT is not needed."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from batchline.engine.loading.model_manager import ModelManager
from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.ring import Ring
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.models.cache_sizes import CacheSizes
from batchline.models.checkpoints.config import load_config
from batchline.models.hardware.arena import arena
from batchline.models.kernels.cuda.graphs import Graphs
from batchline.models.loading.adapter import find_targets, read_updates
from batchline.models.operations import BLOCKS, Operation
from batchline.models.step import Step
from tests.gpu.test_engine import GPU, Waits
from tests.support.adapters import write_adapter
from tests.support.kernels import merged, whole_stage
from tests.support.reference import assert_greedy, long_unless, reference_logprobs
from tests.support.requests import changed, request_of

ROW = request_of(prompts=[list(range(5, 45 if GPU else 10))], max_tokens=2, logprobs=0, ignore_eos=True)


@pytest.mark.parametrize(
    ("plain", "options"),
    [
        ((), {"graphs": True}),
        long_unless(GPU, BLOCKS, {}),
        long_unless(GPU, tuple(Operation), {}),
        long_unless(GPU, (), {"dtype": "float16"}),
    ],
    ids=["graphs", "unfused", "plain", "float16"],
)
def test_adapters_share_steps_that_never_wait_for_the_device(
    device, tiny, tmp_path, monkeypatch, plain, options
):
    base = tiny() if GPU else tiny("llama", num_hidden_layers=1, num_key_value_heads=1)
    adapters = [write_adapter(tmp_path / str(rank), base, rank, rank) for rank in (3, 20)]
    usual = {"device": "cuda", "dtype": "float32", "kv_cache": 8 << 20, "graphs": GPU}
    options = EngineOptions(**usual | options)
    manager = ModelManager(StageRunner(Ring(device.with_plain(plain))))

    def run(folders):
        for id, folder in enumerate(folders):
            adapter = folder and Model(str(folder), "adapter", str(folder), options)
            manager.add(Model("base", "base", str(base), options), [changed(ROW, id=id)], adapter)
        results = []
        while manager.busy:
            results += manager.step()
        return sorted(results, key=lambda result: result["id"])

    graphed = []
    run_graph = Graphs.run
    monkeypatch.setattr(Graphs, "run", lambda *given: graphed.append(run_graph(*given)) or graphed[-1])
    run(adapters)  # loading them does wait
    assert arena._block is not None  # or the next model would find the card full
    graphed.clear()  # of the warm-up's step
    with Waits() as waits:
        results = run([*adapters, None])
    assert waits.seen
    assert not waits.found
    assert [result["batch_size"] for result in results] == [3] * 3
    assert all(output is not None for output in graphed)
    assert bool(graphed) == (options.graphs and Operation.ATTENTION not in plain)
    results += run([None])
    references = [*(merged(base, adapter) for adapter in adapters), base, base]
    for reference, result in zip(references, results, strict=True):
        assert_greedy(reference, ROW, result, tolerance=1e-3 if options.dtype == "float32" else 0.05)


def test_a_graph_outlives_its_adapters_unless_they_outgrow_it(device, tiny, tmp_path):
    base = tiny("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    stage = whole_stage(base, device)
    stage.prove(16)
    stage.kernels.allocate(CacheSizes(pages=1))
    targets = find_targets(load_config(base, False), False)
    tokens, seen = [5, 9], []
    for number, rank in enumerate((4, 16, 20, 8), 1):
        folder = write_adapter(tmp_path / str(rank), base, rank, rank)
        stage.adapters.drop([number - 1])
        stage.adapters.add(number, read_updates(folder, targets, range(1)), targets.values())
        step = Step.pack(tokens, [[0, 1], [1, 1]], [0, 0], [0, 1], adapters=np.array([number] * 2))
        found = stage.logits(stage.forward(step, None)).log_softmax(1).cpu()
        torch.testing.assert_close(found, reference_logprobs(merged(base, folder), tokens), atol=1e-3, rtol=0)
        [graph] = stage.kernels.graphs.buckets.values()
        seen.append((graph, [one._device_table for one in stage.adapters._low_ranks.values()]))
    graphs, tables = zip(*seen, strict=True)
    assert [after is before for before, after in pairwise(graphs)] == [True, False, True]
    assert len({tuple(table.data_ptr() for table in own) for own in tables}) == 1
    stage.kernels.vacate()


@pytest.mark.parametrize("wrong", [False, True])
def test_the_kernel_gives_way_to_the_plain_one_only_if_it_is_wrong(
    device, dtype, tiny, monkeypatch, caplog, wrong
):
    if wrong:
        monkeypatch.setattr("batchline.models.kernels.cuda.low_rank.LowRank.tile_tokens", 64)  # too many
    stage = whole_stage(tiny("llama", num_hidden_layers=1), device, str(dtype).removeprefix("torch."))
    assert stage.adapters.add(1, [], []) == 0
    assert stage.kernels.choose(Operation.LOW_RANK, None).is_plain == wrong
    assert ("Triton low rank kernel is replaced" in caplog.text) == wrong
