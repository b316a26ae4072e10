"""The tests of faults are worth only as much as the harness that injects them."""

import pytest

from tests.support.chaos import Trial
from tests.support.site import FAULTS

pytestmark = pytest.mark.quick

BROKEN_HARNESS = 70


def test_an_unknown_fault_is_an_error(embedded):
    done = embedded.cli("list", faults={"slwo": 1}, code=BROKEN_HARNESS)
    assert "there is no fault called slwo" in done.stderr


@pytest.mark.parametrize(
    ("fault", "removal", "said"),
    [
        ("before_commit", "from batchline.jobs.queue.work import Queue; del Queue.commit", "commit"),
        (
            "never_polls",
            "from batchline.workers import service; del service.POLL_SECONDS",
            "POLL_SECONDS",
        ),
    ],
    ids=["a method", "a constant"],
)
def test_a_name_that_is_gone_is_an_error(embedded, tmp_path, fault, removal, said):
    (first := tmp_path / "first").mkdir()
    (first / "sitecustomize.py").write_text(
        f"{removal}\nimport runpy\nrunpy.run_path('{FAULTS}/sitecustomize.py')"
    )
    done = embedded.cli(
        "list", faults={fault: 1}, env={"PYTHONPATH": f"{first}:{FAULTS}"}, code=BROKEN_HARNESS
    )
    assert f"has no attribute '{said}'" in done.stderr


def test_a_trial_whose_log_stays_empty_proves_nothing(embedded, fake_model):
    trial = Trial(embedded, fake_model(), 5, fake=True)
    trial.submit()
    embedded.fake_worker()  # which does not log its rows
    with pytest.raises(AssertionError, match="the log does not show"):
        trial.check()
