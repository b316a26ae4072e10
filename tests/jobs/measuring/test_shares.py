"""Shares agree with the reference's, and their intervals keep their promise in simulation."""

import numpy as np
import pytest

from batchline.jobs.labelling.judging import JudgedRow
from batchline.jobs.labelling.questions import Labelled
from batchline.jobs.labelling.statistics import wilson_interval
from batchline.jobs.measuring.prediction_powered import Stratum, estimate_share
from batchline.jobs.measuring.shares import ShareTally
from batchline.jobs.places import Place
from batchline.storage.errors import Refused
from tests.support.answering import Answerer
from tests.support.measured import LABELS, OPTIONS, as_told, labelled_job, tickets

pytestmark = pytest.mark.quick

# The two strata, and what ppi-python 0.2.3's ppi_mean_pointestimate and ppi_mean_ci give for the same rows.
REFERENCE = [
    ((30000, 640, 510), (70000, 1360, 95), 0.28743348, 0.27368993, 0.30117704),
    ((4500, 470, 260), (5500, 530, 30), 0.28000504, 0.25595443, 0.30405565),
    ((800, 65, 55), (9200, 935, 60), 0.12468483, 0.10830092, 0.14106875),
    ((5000, 480, 200), (5000, 520, 300), 0.5, 0.46901025, 0.53098975),  # a model worse than none
]
MODELS = {  # the chance that a row gets the label, if it is its own and if it is not, given the label's share
    "good": lambda share: (0.9, 0.1 * share / (1 - share)),
    "poor": lambda share: (0.6, 0.6 * share / (1 - share)),
    "guessing": lambda share: (0.3, 0.3),
    "never says it": lambda share: (0, 0),
}
RUNS = 1000


@pytest.mark.parametrize(("given", "others", "share", "low", "high"), REFERENCE)
def test_large_samples_have_ppi_pythons_estimate_and_width(given, others, share, low, high):
    found = estimate_share(Stratum(*given), Stratum(*others), accuracy=0.5, is_whole=False)
    assert found.share == pytest.approx(share, abs=(high - low) / 10)
    assert found.high - found.low == pytest.approx(high - low, rel=0.03)


@pytest.mark.parametrize(
    ("rows", "sampled", "is_whole"),
    [(20_000, 30, True), (20_000, 200, True), (300, 200, True), (400, 200, False)],
)
def test_intervals_cover_and_are_no_wider_than_the_gold_samples_own(rows, sampled, is_whole):
    rng = np.random.default_rng(0)
    coverages = []
    for share in (0.01, 0.1, 0.4):
        for model, chances in MODELS.items():
            own, other = chances(share)
            cells = np.array([share * own, (1 - share) * other, share * (1 - own), (1 - share) * (1 - other)])
            job = np.round(cells * rows).astype(int)
            truth = (job[0] + job[2]) / job.sum() if is_whole else share
            covered, widths = 0, []
            for _ in range(RUNS):
                job = job if is_whole else rng.multinomial(rows, cells)
                hit, false, missed, rest = rng.multivariate_hypergeometric(job, sampled).tolist()
                given = Stratum(int(job[:2].sum()), hit + false, hit)
                found = estimate_share(
                    given, Stratum(int(job[2:].sum()), missed + rest, missed), own, is_whole
                )
                assert 0 <= found.low <= found.share <= found.high <= 1
                covered += found.low <= truth <= found.high
                low, high = wilson_interval(hit + missed, sampled)
                widths.append((found.high - found.low) / (high - low))
            assert max(widths) <= 1
            assert np.mean(widths) < 0.9 or model != "good" or share == 0.01
            coverages.append(covered / RUNS)
    assert min(coverages) > 0.92 and np.mean(coverages) > 0.945


@pytest.mark.parametrize(("labels", "accuracy"), [(10, 1.0), (10, 0.9), (77, 0.86), (77, 0.3)])
def test_the_shares_of_many_labels_are_not_biased(labels, accuracy):
    rng = np.random.default_rng(0)
    truth = rng.integers(labels, size=10_000)
    said = np.where(rng.random(len(truth)) < accuracy, truth, rng.integers(labels, size=len(truth)))
    sums = []
    for _ in range(60):
        sample = rng.choice(len(truth), 200, replace=False)
        gold, given = truth[sample], said[sample]
        total = 0
        for label, rows in enumerate(np.bincount(said).tolist()):
            own = Stratum(rows, int(sum(given == label)), int(sum(gold[given == label] == label)))
            others = Stratum(len(truth) - rows, 200 - own.sampled, int(sum(gold == label)) - own.gold)
            total += estimate_share(own, others, np.mean(gold == given)).share
        sums.append(total)
    assert np.mean(sums) == pytest.approx(1, abs=0.015)


def test_a_table_is_refused_as_a_sheet(embedded):
    with pytest.raises(Refused, match="Save a table first"):
        embedded.client.evaluate(labelled_job(embedded, tickets(3)), sheet=tickets(3))


def test_a_job_counts_failed_rows_and_labels_that_it_never_gives_but_no_skipped_row(embedded):
    rows = [*tickets(40), *[{"text": "fail 0", "truth": "other"}] * 10]
    job = labelled_job(embedded, [*rows, {"text": "", "truth": "card"}], skip_empty=True)
    found = embedded.client.evaluate(job, "truth")
    assert found["shares_note"] == "Shares of 50 rows, counted from their gold labels."
    assert list(found["shares"]) == ["card", "loan", "login", "other"]
    for label, one in found["shares"].items():
        share = sum(row["truth"] == label for row in rows) / 50
        assert [one["estimate"], *one["interval"]] == pytest.approx([share] * 3)
        assert one["counted"] == sum(row["text"].startswith(label) for row in rows) / 50

    sample = embedded.client.evaluate(labelled_job(embedded, tickets(200), sample=50), "truth")
    gold = sample["labels"]["loan"]["support"]
    assert sample["shares"]["loan"]["interval"] == pytest.approx(wilson_interval(gold, 50), abs=0.03)


def test_gold_rows_that_may_not_be_random_are_said_to_be_so(embedded):
    rows = [row | {"gold": row["truth"] if number < 30 else ""} for number, row in enumerate(tickets(90))]
    found = embedded.client.evaluate(labelled_job(embedded, rows))
    assert "only if those were drawn at random" in found["shares_note"]
    assert "the input's first" in found["warnings"][0]
    assert not embedded.client.evaluate(labelled_job(embedded, rows[::2] + rows[1::2]))["warnings"]

    job = embedded.submit(rows, **OPTIONS, labels=LABELS)
    answerer = Answerer(embedded.backend)
    answerer.shards.record([{"id": one.id, **as_told(one)} for one in answerer.claim()[:60]])
    answerer.shards.save(now=answerer.shards.held)
    assert "No shares can be given. The job has not finished" in embedded.cli("evaluate", job).stdout


def test_examples_count_under_their_labels_and_never_as_the_sample():
    def add(tally, count, gold, example=None):
        for _ in range(count):
            tally.add(JudgedRow(1, Place(None, 1), {}, gold, Labelled("a"), Labelled("a"), example), True)

    tally = ShareTally(["a", "b"], is_whole=True)
    add(tally, 20, "b", "b")
    add(tally, 20, None, "b")
    add(tally, 30, None)
    assert "were the job's examples" in tally.why_none()
    add(tally, 30, "a")
    share = tally.shares()["b"]
    assert tally.why_none() is None and share["estimate"] == share["interval"][0] == 0.4
    assert 0.4 < share["interval"][1] < 0.5
