"""A rank on another host than rank 0's."""

from dataclasses import replace

from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.stage_cache import Host


def test_a_host_decides_its_own_memory_trust_and_graphs_but_not_the_precision():
    leaders = EngineOptions(dtype="bfloat16", kv_cache=1, trust_remote_code=True, graphs=True)
    own = EngineOptions(dtype="float32", kv_cache=2, trust_remote_code=False, graphs=False)
    model = Model("key", "name", "/folder", leaders)
    assert Host(options=own).options_for(model) == replace(own, dtype="bfloat16")
    assert Host().options_for(model) == leaders
