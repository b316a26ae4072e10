"""/metrics keeps the names, kinds and labels that dashboards are built on."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.answering import Answerer, numbered
from tests.support.serving import Api


def test_metrics_keep_their_names_kinds_and_labels(embedded):
    embedded.submit(numbered(4))
    Answerer(embedded.backend).drain(fail=lambda request: request.input.prompts == ["row 0"])
    embedded.submit(numbered(1))
    Answerer(embedded.backend).drain(fail=lambda _: True)
    embedded.submit(numbered(5), queue="night")
    api = Api(embedded)

    found = api.metrics()
    assert found.pop('batchline_oldest_waiting_seconds{queue="night"}') > 0
    roles = ("leader", "member", "spare", "waiting", "refused")
    assert found == {
        'batchline_queue_jobs{queue="default"}': 0,
        'batchline_queue_jobs{queue="night"}': 1,
        'batchline_queue_rows{queue="default"}': 0,
        'batchline_queue_rows{queue="night"}': 5,
        'batchline_oldest_waiting_seconds{queue="default"}': 0,
        'batchline_rows_total{outcome="succeeded"}': 3,
        'batchline_rows_total{outcome="failed"}': 2,
        'batchline_tokens_total{kind="prompt"}': 6,
        'batchline_tokens_total{kind="cached"}': 0,
        'batchline_tokens_total{kind="completion"}': 3,
        "batchline_retries_total": 0,
        "batchline_failed_jobs_total": 1,
        "batchline_failed_ticks_total": 0,
        "batchline_chore_errors_total": 0,
        **{f'batchline_workers{{role="{role}"}}': 0 for role in roles},
        "batchline_pending_requests": 0,
    }
    for family in text_string_to_metric_families(api.call("GET", "/metrics")[1]):
        for sample in family.samples:
            assert family.type == ("counter" if sample.name.endswith("_total") else "gauge")
