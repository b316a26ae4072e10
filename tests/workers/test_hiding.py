"""A rank does without the libraries that torch and transformers import only because they are installed."""

from contextlib import closing

import psutil
import pytest

from batchline.workers.group import process
from tests.support.ranks import Ranks
from tests.support.reference import varied_requests


@pytest.mark.long
def test_a_rank_on_a_cpu_loads_neither_scipy_nor_triton(tiny, monkeypatch):
    pytest.importorskip("scipy")
    monkeypatch.setattr(process, "FORK_SERVER", process.ForkServer())
    known = set(psutil.Process().children(recursive=True))
    with closing(Ranks()) as ranks:
        ranks.run(tiny(), varied_requests(4))
        started = set(psutil.Process().children(recursive=True)) - known
        [rank] = [one for one in started if one.parent() in started and "forkserver" in str(one.cmdline())]
        mapped = " ".join(one.path for one in rank.memory_maps())
    process.FORK_SERVER.kill()
    assert [f"site-packages/{name}/" in mapped for name in ("torch", "scipy", "triton")] == [
        True,
        False,
        False,
    ]
