import json
import os
from contextlib import closing

import pytest

from batchline.workers.group import process
from tests.support.ranks import Ranks
from tests.support.requests import request_of
from tests.support.site import FAULTS


@pytest.fixture
def faulty_ranks(monkeypatch):
    """Ranks get their faults from their fork server's environment, so these need a fork server of their own."""

    def install(faults):
        monkeypatch.setenv("PYTHONPATH", FAULTS, prepend=os.pathsep)
        monkeypatch.setenv("FAULTS", json.dumps(faults))

    monkeypatch.setattr(process, "FORK_SERVER", process.ForkServer())
    yield install
    process.FORK_SERVER.kill()


@pytest.mark.long
def test_a_stall_is_not_taken_for_a_slow_stage(tiny, faulty_ranks, tmp_path, caplog):
    """As when a first run compiles its kernels."""
    caplog.set_level("INFO", "batchline")
    log = tmp_path / "log"
    faulty_ranks({"stalls": [3, 3], "log": str(log)})
    model = tiny(num_hidden_layers=12)
    requests = [request_of(prompts=[[5, 6]], max_tokens=6, ignore_eos=True)]
    with closing(Ranks(pipeline=2)) as two:
        two.run(model, requests)
        assert log.read_text().count("stalled") == 2
        two.group.rebalance()
        two.run(model, requests)
    assert caplog.text.count(" loaded ") == 1
