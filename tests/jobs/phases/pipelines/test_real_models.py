"""A phase gives what a job of its own would, on real ranks."""

import pyarrow
import pytest


def test_phases_equal_the_same_steps_as_separate_jobs(embedded, tiny):
    rows = [{"text": f"row {n} {'ab' * (n % 7)}", "gold": ["yes", "no", None][n % 3]} for n in range(70)]
    writing = {"template": "{{ text }}", "set": {"max_tokens": 4}}
    judging = {"template": "{{ text }} {{ said }}", "labels": ["yes", "no"], "calibrate": "gold"}
    with embedded.client.session(model=str(tiny()), device="cpu", progress=False) as session:
        phases = [{"name": "said"} | writing, {"name": "judge"} | judging]
        whole = session.run(pyarrow.Table.from_pylist(rows), phases=phases).to_pylist()
        said = [
            row | {"said": one["output"]} for row, one in zip(rows, session.run(rows, **writing), strict=True)
        ]
        judged = session.run(said, **judging)
    assert whole == [
        row | {"judge": one["label"], "judge_confidence": pytest.approx(one["label_confidence"], abs=1e-5)}
        for row, one in zip(said, judged, strict=True)
    ]


def test_failed_rows_are_warned_of_and_a_check_counts_the_samples_to_reuse(embedded, tiny, caplog):
    rows = [{"text": "a"}, {"text": "a"}, {"text": "long " * 5000}]
    phases = [{"name": "said", "template": "{{ text }}", "set": {"max_tokens": 2, "temperature": 1}}]
    options = {"model": str(tiny()), "device": "cpu", "phases": phases, "reuse": True}
    assert len(embedded.client.run(rows, **options, seed=1, progress=False)) == 2
    assert "lacks the rows that failed (1)" in caplog.text
    assert [embedded.client.check(rows, **options, seed=seed)["rows"]["reused"] for seed in (1, 2)] == [2, 0]
