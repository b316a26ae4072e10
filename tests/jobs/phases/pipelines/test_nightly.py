"""A schedule runs a job of phases at each tick."""

import pytest

from batchline.jobs.outputs.delivery import deliver_due
from tests.support.pipelines import prompt_of, work
from tests.support.site import read_rows, write_rows

pytestmark = pytest.mark.quick


def test_a_tick_computes_only_what_its_new_rows_touch(embedded):
    phases = [
        {"name": "first", "template": "a {{ text }}", "set": {"temperature": 1}},
        {"name": "sorted", "sql": "FROM first ORDER BY text"},
        {"name": "second", "template": "b {{ first }}", "set": {"temperature": 1}},
    ]
    input, output = embedded.folder / "in.jsonl", embedded.folder / "out.jsonl"
    options = {"model": "m", "phases": phases, "reuse": True, "seed": 1}
    embedded.client.add_schedule("nightly", input, cron="@yearly", output=output, **options)
    for texts, new in (("yx", "xy"), ("zxwy", "wz")):
        write_rows(input, [{"text": text} for text in texts])
        embedded.client.run_schedule("nightly")
        assert sorted(prompt_of(request)[-1].lower() for request in work(embedded)) == sorted(2 * new)
        deliver_due(embedded.backend, "worker")
        assert [row["second"] for row in read_rows(output.read_text())] == [
            f"B A {text.upper()}" for text in sorted(texts)
        ]
