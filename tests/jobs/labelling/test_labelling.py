"""From a table to evaluated labels, on fake ranks."""

import csv
import datetime
import decimal
import json
import signal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from scipy import special, stats
from sklearn import metrics

from tests.support.faults.made_up import made_up_scores
from tests.support.ranks import checkpoint
from tests.support.servers import until
from tests.support.site import FAKE, make_fake_model

LABELS = ["card", "loan", "other!"]


def true_label(text):
    scores = made_up_scores("the truth", text, LABELS)
    return max(LABELS, key=lambda label: scores[label] - 20 * label.endswith("!"))


def table(site, count=200, name="in.csv"):
    """A tenth of the rows have no gold label, and the others have theirs as somebody typed it."""
    rows = [[f"row {n}", f" {true_label(f'row {n}').title()}" if n % 10 else ""] for n in range(count)]
    with (site.folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([["text", "Gold"], *rows])
    return site.folder / name


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def labelling(fake_model):
    return {"model": str(fake_model()), "template": "{{ text }}", "labels": LABELS}


def test_a_run_gives_labels_and_advice_and_calibration_mends_a_bias(embedded, fake_model):
    path = table(embedded)
    flags = ["--model", fake_model(), "--template", "{{ text }}", "--labels", ", ".join(LABELS)]
    done = embedded.cli("run", path, *flags, "--name", "raw", "-o", "raw.csv", faults=FAKE)
    assert "Nearly every row got the label 'other!'" in done.stderr
    [first, *_] = read_csv(embedded.folder / "raw.csv")
    assert list(first) == ["text", "Gold", "label", "label_confidence", "error"]
    assert 'labels = ["card", "loan", "other!"]' in embedded.cli("status", "raw").stdout

    done = embedded.cli(
        "run", path, *flags, "--name", "fitted", "--calibrate", "gold", "-o", "fit.csv", faults=FAKE
    )
    assert "Nearly every" not in done.stderr
    rows = read_csv(embedded.folder / "fit.csv")
    gold, given = zip(
        *((row["Gold"].strip().lower(), row["label"]) for row in rows if row["Gold"]), strict=True
    )
    assert metrics.accuracy_score(gold, given) > 0.8
    done = embedded.cli("evaluate", "fitted", "--gold", "gold", "--json")
    assert "judged by a fit that leaves it out" in done.stderr
    held_out = json.loads(done.stdout)
    assert held_out["rows"] == 180 and held_out["accuracy"] > 0.8

    embedded.cli("run", path, *flags, "--name", "blank", "--calibrate", "blank", "-o", "fit.csv", faults=FAKE)
    rows = read_csv(embedded.folder / "fit.csv")
    given = [row["label"] for row in rows if row["Gold"]]
    found = embedded.client.evaluate("blank", "gold")
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(gold, given))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(gold, given, average="macro"))
    assert found["confusion"] == {"labels": LABELS, "counts": metrics.confusion_matrix(gold, given).tolist()}
    expected = zip(*metrics.precision_recall_fscore_support(gold, given), strict=True)
    assert [list(one.values()) for one in found["labels"].values()] == [
        pytest.approx(one) for one in expected
    ]
    wrong = [
        float(row["label_confidence"])
        for row in rows
        if row["Gold"].strip().lower() not in ("", row["label"])
    ]
    assert [one["confidence"] for one in found["mistakes"]] == sorted(wrong, reverse=True)[:10]
    assert sum(one["rows"] for one in found["calibration"]["bins"]) == found["rows"] == 180
    assert "Accuracy: " in embedded.cli("evaluate", "raw", "--gold", "Gold").stdout
    assert (
        "Its columns are 'text', 'Gold'" in embedded.cli("evaluate", "raw", "--gold", "kind", code=2).stderr
    )

    compared = embedded.client.compare("raw", "blank", gold="gold")
    gained = sum(one == other != "other!" for one, other in zip(gold, given, strict=True))
    lost = sum(one == "other!" != other for one, other in zip(gold, given, strict=True))
    assert compared["test"]["p_value"] == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)
    assert (
        compared["differing"] == len(compared["differences"]) == sum(row["label"] != "other!" for row in rows)
    )
    assert "Bowker's paired test" in embedded.cli("compare", "raw", "fitted").stdout


def test_calibrating_by_the_blank_row_subtracts_its_scores_and_computes_it_once(embedded, labelling):
    embedded.fake_worker()
    job = embedded.client.submit(table(embedded, 50), **labelling, calibrate="blank")
    fingerprint = checkpoint(labelling["model"]).fingerprint
    blank = made_up_scores(fingerprint, "N/A", LABELS)
    results = embedded.finish(job)
    for row in results:
        own = made_up_scores(fingerprint, row["request"]["prompt"], LABELS)
        expected = special.softmax([own[label] - blank[label] for label in LABELS])
        [choice] = row["result"]["choices"]
        assert list(choice["probabilities"].values()) == pytest.approx(expected)
        assert choice["text"] == LABELS[expected.argmax()]
    own_tokens = sum(len(row["request"]["prompt"]) for row in results)  # a fake rank has one for each byte
    assert embedded.client.status(job)["tokens"]["prompt"] == own_tokens + len("N/A")


@pytest.mark.parametrize("calibrate", ["blank", "gold"])
def test_a_job_that_calibrates_reuses_no_pruned_answer_but_the_reverse_will_do(
    embedded, labelling, calibrate
):
    embedded.fake_worker()

    def reused(template, **options):
        given = labelling | {"template": template, "reuse": True} | options
        embedded.finish(job := embedded.client.submit(table(embedded, 30), **given))
        return embedded.client.status(job)["rows"]["reused"]

    assert [reused("{{ text }}"), reused("{{ text }}", priority=1)] == [0, 30]
    assert reused("{{ text }}", calibrate=calibrate) == 0
    assert [reused("{{ text }}?", calibrate=calibrate), reused("{{ text }}?")] == [0, 30]


def test_a_rows_candidate_labels_are_scored_and_its_labels_stay_data(embedded, fake_model):
    embedded.fake_worker()
    body = {
        "model": str(fake_model()),
        "messages": [{"role": "user", "content": "a"}],
        "candidate_labels": ["x", "y!"],
    }
    rows = [
        {"custom_id": "1", "body": body},
        {"model": str(fake_model()), "prompt": "a", "labels": ["x", "y"]},
    ]
    scored, plain, both = embedded.finish(embedded.submit([*rows, body | {"guided_choice": ["x"]}]))
    [choice] = scored["response"]["body"]["choices"]
    assert (choice["message"]["content"], round(choice["probabilities"]["y!"])) == ("y!", 1)
    assert "probabilities" not in plain["result"]["choices"][0]
    assert "cannot go with structured output" in both["error"]["message"]


def test_typed_tables_keep_their_columns_and_skipped_rows_get_no_answer(site, labelling):
    given = pyarrow.table(
        {
            "text": pyarrow.array(["=1+1", " ", "b\x00_x0041_", None, "c"], pyarrow.large_string()),
            "id": pyarrow.array([1, 2, 3, 4, 2**63], pyarrow.uint64()),
            "at": pyarrow.array([datetime.datetime(2024, 2, 1)] * 5, pyarrow.timestamp("ns", "Asia/Tokyo")),
            "price": [decimal.Decimal("1.10")] * 5,
            "raw": [b"\xff"] * 5,
            "kind": pyarrow.array(list("ababa")).dictionary_encode(),
        }
    )
    pyarrow.parquet.write_table(given, site.folder / "in.parquet", row_group_size=2)
    site.fake_worker()
    job = site.client.submit(site.folder / "in.parquet", **labelling, skip_empty=True, strict=True)
    site.finish(job)
    assert site.client.status(job)["rows"].items() >= {"succeeded": 5, "skipped": 2, "failed": 0}.items()
    for name in ("out.parquet", "out.xlsx"):
        site.client.write_results(job, site.folder / name)
    found = pyarrow.parquet.read_table(site.folder / "out.parquet")
    assert found.schema.types == [*given.schema.types, pyarrow.string(), pyarrow.float64(), pyarrow.string()]
    assert found.select(given.column_names).to_pylist() == given.to_pylist()
    assert found["label"].to_pylist() == ["other!", None, "other!", None, "other!"]
    header, formula, _, escaped, _, huge = openpyxl.load_workbook(site.folder / "out.xlsx").active.rows
    assert [cell.value for cell in header] == found.column_names
    assert [(cell.value, cell.data_type) for cell in formula[:2]] == [("=1+1", "s"), (1, "n")]
    assert (huge[1].value, escaped[7].data_type) == (str(2**63), "n")


def test_equal_rows_are_computed_once_across_shards_and_windows(site, fake_model, monkeypatch):
    monkeypatch.setattr("batchline.jobs.phases.sharding.WINDOW_ROWS", 100)
    settings = {"model": str(fake_model()), "max_tokens": 1}
    rows = [{"prompt": f"row {n % 30:02}", "own": n} | settings for n in range(300)]
    rows += [{"prompt": "row 00", "temperature": 1} | settings] * 2 + [
        {"prompt": "row 00", "top_k": 2} | settings
    ]
    site.fake_worker()
    for _ in range(2):  # a later job without --reuse takes nothing from this one
        job = site.submit(rows)
        results = site.finish(job)
        status = site.client.status(job)
        assert (status["rows"]["repeated"], status["rows"]["reused"], status["tokens"]["prompt"]) == (
            270,
            0,
            33 * 6,
        )
    assert [row["request"] for row in results] == rows
    assert len({(row["request"]["prompt"], row["result"]["choices"][0]["text"]) for row in results}) == 32


def test_the_whole_job_reuses_its_samples_rows(embedded, labelling):
    embedded.fake_worker()
    path = table(embedded)
    texts = []
    for sample, reused in ((20, 0), (50, 20), (None, 50)):
        job = embedded.client.submit(path, **labelling, sample=sample)
        texts.append([int(row["request"]["prompt"][4:]) for row in embedded.finish(job)])
        assert (len(texts[-1]), embedded.client.status(job)["rows"]["reused"]) == (sample or 200, reused)
    assert texts[0] == sorted(set(texts[0]) & set(texts[1])) and texts[0][-1] > 100


@pytest.mark.parametrize("site", ["embedded", pytest.param("service", marks=pytest.mark.long)], indirect=True)
def test_a_cascade_keeps_its_bound_and_its_sample_through_kills(site, fake_model):
    large, small = str(fake_model("large")), str(fake_model("small"))
    options = {
        "model": large,
        "template": "{{ text }}",
        "labels": ["a", "b", "c"],
        "cascade": small,
        "seed": 1,
    }
    path = table(site, 1500)
    job = site.client.submit(path, **options)
    for moment, hangs_after in (
        (lambda status: status["rows"]["succeeded"], {small: 1000}),
        (lambda status: status["cascade"], {large: 300}),  # which are the sample
    ):
        worker = site.fake_worker(faults={"hangs_after": hangs_after})
        until(lambda moment=moment: moment(site.client.status(job)))
        worker.send_signal(signal.SIGKILL)
        assert site.client.status(job)["status"] != "finished"
    site.fake_worker()
    site.finish(job)
    unbroken = site.client.submit(path, **options)
    site.finish(unbroken)
    for name in (job, unbroken):
        site.client.write_results(name, site.folder / f"{name}.csv")
    rows = read_csv(site.folder / f"{job}.csv")
    assert rows == read_csv(site.folder / f"{unbroken}.csv")

    status = site.client.status(job)
    decision = status["cascade"]
    assert (status["rows"]["total"], status["rows"]["succeeded"], decision["helps"]) == (1500, 1500, True)
    assert [row["text"] for row in rows] == [f"row {n}" for n in range(1500)]
    cheap = [row for row in rows if row["answered_by"] == small]
    assert len(cheap) / 1500 == decision["saved"] > 0.5
    assert min(float(row["label_confidence"]) for row in cheap) > decision["threshold"] > 0
    fingerprint = checkpoint(large).fingerprint
    scores = [made_up_scores(fingerprint, row["text"], "abc") for row in rows]
    differing = [row for row, own in zip(rows, scores, strict=True) if row["label"] != max(own, key=own.get)]
    assert 0 < len(differing) <= 0.05 * 1500 and all(row["answered_by"] == small for row in differing)


def test_a_cascade_says_when_its_small_model_is_no_help(embedded, fake_model):
    flags = ["--model", fake_model("large"), "--template", "{{ text }}", "--labels", "a,b", "-o", "out.csv"]
    done = embedded.cli("run", table(embedded, 40), *flags, "--cascade", fake_model("small"), faults=FAKE)
    assert "is no help" in done.stderr
    assert {row["answered_by"] for row in read_csv(embedded.folder / "out.csv")} == {str(fake_model("large"))}


def test_a_cascade_decides_nothing_until_its_sample_is_answered(embedded, fake_model, tmp_path):
    large = tmp_path / "large"
    embedded.fake_worker(env={"BATCHLINE_GIVE_UP_SECONDS": "0.1"})
    options = {
        "template": "{{ text }}",
        "labels": ["a", "b"],
        "cascade": str(fake_model("small")),
        "agreement": 0.8,
    }
    job = embedded.client.submit(table(embedded), model=str(large), **options)
    status = embedded.client.wait(job, 60)
    assert (status["status"], status["cascade"]) == ("failed", None)
    assert "no threshold is chosen" in status["error"] and "no such folder" in status["error"]
    make_fake_model(large, "large")
    assert embedded.client.retry(job)
    assert len(embedded.finish(job)) == 200
    assert embedded.client.status(job)["cascade"]["sample_agreement"] > 0.7
