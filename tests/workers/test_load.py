"""What a worker reports of its speed, its stages and its KV cache."""

from tests.support.servers import until
from tests.support.serving import Api
from tests.support.site import sampled_rows


def test_a_busy_worker_shows_its_load_and_an_idle_one_an_empty_cache(embedded, tiny):
    embedded.worker("--pipeline", 2, "--kv-cache", "1MB", faults={"slow_layer": 0.01})
    api = Api(embedded)
    job = embedded.submit(sampled_rows(tiny(), 400, max_tokens=300))
    [report] = until(lambda: [one for one in embedded.client.workers() if min(one["busy"] or [0]) > 0.2])
    assert len(report["busy"]) == 2
    assert max(report["busy"]) <= 1

    def metric(name):
        return api.metrics()[f'batchline_worker_{name}{{worker="{report["id"]}"}}']

    assert metric("tokens_per_second") > 0
    assert 0.05 < metric("kv_cache_use") <= 1
    embedded.client.cancel(job)
    until(lambda: metric("kv_cache_use") == 0)
