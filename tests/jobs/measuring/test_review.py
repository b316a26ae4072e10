"""`review` draws a sheet, and `evaluate` reads it back after whatever people do to sheets."""

import json
from collections import Counter

import openpyxl
import pytest
from scipy import stats

from batchline.jobs import Refused
from tests.support.learning import Models, fake_embedder, messages
from tests.support.measured import (
    LABELS,
    OPTIONS,
    answer_all,
    as_told,
    labelled_job,
    read_csv,
    tickets,
    write_csv,
)

pytestmark = pytest.mark.quick
ROWS = tickets(300)


def drawn(site, job, name="sheet.csv", **options):
    site.client.review(job, path := site.folder / name, **options)
    return read_csv(path)


def filled(rows, column="gold"):
    return [row | {column: row["truth"]} for row in rows]


def test_a_workbook_is_drawn_filled_in_and_read_back_by_the_commands(embedded):
    job = labelled_job(embedded, ROWS, name="tickets")
    done = embedded.cli("review", "tickets", "-n", 80, "-o", "sheet.xlsx")
    assert "batchline evaluate tickets --gold sheet.xlsx" in done.stdout
    book = openpyxl.load_workbook(path := embedded.folder / "sheet.xlsx")
    header, *rows = book.active.iter_rows()
    assert [cell.value for cell in header] == ["text", "truth", "gold", "review_id", "review_draw"]
    [choices] = book.active.data_validations.dataValidation
    assert (str(choices.sqref), choices.formula1) == ("C2:C81", "Labels!$A$1:$A$3")
    assert [label for (label,) in book["Labels"].values] == LABELS
    with pytest.raises(Refused, match="nothing in its column 'gold'"):
        embedded.client.evaluate(job, path)
    for _, truth, gold, *_ in rows:
        gold.value = truth.value
    book.save(path)

    right = sum(text.value.startswith(f"{truth.value} ") for text, truth, *_ in rows)
    shown = embedded.cli("evaluate", "tickets", "--gold", "sheet.xlsx")
    assert f"Accuracy: {right / 80:.1%} of 80 rows" in shown.stdout and not shown.stderr
    assert "Shares of 300 rows, corrected by 80 gold rows drawn at random." in shown.stdout
    loan = embedded.client.evaluate(job, path)["shares"]["loan"]
    low, high = loan["interval"]
    assert loan["counted"] < low < sum(row["truth"] == "loan" for row in ROWS) / 300 < high
    assert f"{low:.1%} to {high:.1%}" in shown.stdout
    again = embedded.client.submit(path, **OPTIONS, labels=LABELS, calibrate="gold")
    assert embedded.client.status(again)["rows"]["total"] == 80


def test_a_sample_is_seeded_uniform_shuffled_and_not_the_one_that_sample_runs(embedded):
    rows = ROWS[:20]
    job = labelled_job(embedded, rows)
    draws = [[row["text"] for row in drawn(embedded, job, n=5, seed=seed)] for seed in range(60)]
    assert [row["text"] for row in drawn(embedded, job, n=9)][:5] == draws[0]
    for part in (slice(5), slice(2)):  # a sheet that is given up partway is a sample too
        counts = Counter(text for draw in draws for text in draw[part])
        assert stats.chisquare([counts[row["text"]] for row in rows]).pvalue > 0.01
    sample = embedded.finish(labelled_job(embedded, rows, sample=5))
    assert {row["request"]["prompt"] for row in sample} != set(draws[0])


def test_a_sheet_survives_what_people_do_to_it(embedded):
    job = labelled_job(embedded, ROWS)
    rows = filled(drawn(embedded, job, n=60))
    kept, path = rows[:40], embedded.folder / "back.csv"
    expected = embedded.client.evaluate(job, write_csv(path, kept))
    assert expected["rows"] == 40 and expected["shares"]
    worked_on = [
        {
            "Note": "é",
            **{name.title().replace("_", " "): cell.upper() + " " for name, cell in reversed(row.items())},
        }
        for row in sorted(
            [*kept, kept[0], *(row | {"gold": ""} for row in rows[40:50])], key=lambda row: row["text"]
        )
    ]
    write_csv(path, worked_on, "Tickets to check;;\n;;\n", "cp1252", delimiter=";")
    with pytest.raises(Refused, match="--encoding cp1252"):
        embedded.client.evaluate(job, path)
    found = embedded.client.evaluate(job, str(path), encoding="cp1252")
    assert found | {"warnings": [], "gold": "gold"} == expected
    assert not any("passed over" in warning for warning in found["warnings"])  # it only stops early
    write_csv(path, filled(kept, "verdict"))
    assert embedded.client.evaluate(job, "verdict", sheet=path) == expected | {"gold": "verdict"}
    lines = embedded.folder / "back.jsonl"
    embedded.client.review(job, lines, n=40)
    lines.write_text("\n".join(map(json.dumps, filled(map(json.loads, lines.read_text().splitlines())))))
    assert embedded.client.evaluate(job, lines) == expected

    for spoilt, problem in (
        ([*kept, kept[0] | {"gold": "other"}], "back.csv:42: this is the same row as line 2"),
        ([*kept, kept[0] | {"review_id": ""}], "back.csv:42: the row has no review_id"),
        ([{"text": "a", "gold": "card"}], "not a sheet that `batchline review` wrote"),
        (
            [*kept[:5], *(a | {"text": b["text"]} for a, b in zip(kept[5:], kept[:4:-1], strict=True))],
            "sorted",
        ),
    ):
        with pytest.raises(Refused, match=problem):
            embedded.client.evaluate(job, write_csv(path, spoilt))


def test_a_sheet_serves_any_job_of_its_input_and_no_other(embedded):
    job = labelled_job(embedded, ROWS)
    path = write_csv(embedded.folder / "back.csv", filled(drawn(embedded, job, n=100)))
    reworded = labelled_job(embedded, ROWS, template="{{ text }} ?")
    assert embedded.client.evaluate(reworded, path) == embedded.client.evaluate(job, path)
    assert embedded.client.compare(job, reworded, gold=path)["accuracies"][1] < 1

    sample = labelled_job(embedded, ROWS, sample=150)
    found = embedded.client.evaluate(sample, path)
    assert 30 < found["rows"] < 70 and "are not among the job's" in found["warnings"][0]
    assert "the input that these 150 rows sample" in found["shares_note"]
    of_sample = write_csv(embedded.folder / "few.csv", filled(drawn(embedded, sample, "few.csv", n=50)))
    assert embedded.client.evaluate(sample, of_sample)["shares"]
    assert "outside a --sample" in embedded.client.evaluate(job, of_sample)["shares_note"]

    longer = embedded.client.evaluate(labelled_job(embedded, ROWS + tickets(50, 1)), path)
    assert longer["shares"] is None and "could not be drawn then" in longer["shares_note"]
    for rows in (tickets(300, 1), ROWS[:150] + tickets(150, 1)):
        with pytest.raises(Refused, match="drawn from another input"):
            embedded.client.evaluate(labelled_job(embedded, rows), path)


def test_equal_rows_of_several_files_are_told_apart(embedded):
    files = [embedded.file(ROWS[:10]) for _ in range(2)]
    flags = ["--model", "m", "--template", "{{ text }}", "--labels", ",".join(LABELS), "--name", "apart"]
    embedded.cli("submit", *files, *flags)
    embedded.client.submit(files, **OPTIONS, labels=LABELS, name="together")
    answer_all(embedded, as_told)
    for job in ("apart", "together"):
        rows = filled(drawn(embedded, job, f"{job}.csv", n=15))
        found = embedded.client.evaluate(job, write_csv(embedded.folder / "back.csv", rows))
        assert found["shares_note"].startswith("Shares of 20 rows, corrected by 15")


def test_unsure_rows_have_the_smallest_margins_and_are_no_random_sample(embedded):
    least = sorted(ROWS, key=lambda row: float(row["text"].split()[1]))
    repeated = [least[0] | {"text": least[0]["text"] + " "}, least[1] | {"gold": "card"}]
    job = labelled_job(embedded, [*ROWS, *repeated, {"text": "fail 0"}])
    rows = drawn(embedded, job, n=10, unsure=True)
    assert [row["text"] for row in rows] == [row["text"] for row in [least[0], *least[2:11]]]
    found = embedded.client.evaluate(job, write_csv(embedded.folder / "back.csv", filled(rows)))
    assert found["shares"] is None and "--unsure" in found["shares_note"]
    assert "not the whole job's" in found["warnings"][0]

    at_random = filled(drawn(embedded, job, "random.csv", n=30))
    alone, both = (
        embedded.client.evaluate(job, write_csv(embedded.folder / "back.csv", own))["shares"]
        for own in (at_random, at_random + filled(rows))
    )
    assert alone and both == alone


def test_examples_are_never_drawn_and_a_sheet_that_has_taught_is_no_sample(embedded):
    truths = messages(150)
    rows = [
        row | {"truth": row["topic"], "topic": row["topic"] if n < 30 else ""} for n, row in enumerate(truths)
    ]
    rows[-1]["topic"] = "other"  # which is left out of the examples, and is no sample of one
    models = Models(embedded)
    options = {"model": fake_embedder(embedded.folder / "embedder"), "labels": LABELS, "gold": "topic"}
    job = models.run(rows, **options)
    found = embedded.client.evaluate(job)
    assert (found["rows"], found["shares"]) == (31, None) and "the job's examples" in found["shares_note"]

    examples = {row["text"] for row in rows[:30]}
    for how, count in (({"unsure": True}, 119), ({}, 120)):
        sheet = drawn(embedded, job, **how)
        assert len(sheet) == count and examples.isdisjoint(row["text"] for row in sheet)
    assert "topic" not in sheet[0]
    path = write_csv(embedded.folder / "sheet.csv", filled(sheet[:60]))
    found = embedded.client.evaluate(job, path)
    assert "Shares of 150 rows, corrected by 60" in found["shares_note"]
    assert all(one["interval"][0] < 1 / 3 < one["interval"][1] for one in found["shares"].values())
    taught = models.run(rows, **options, examples=str(path))
    assert "the job's examples" in embedded.client.evaluate(taught, path)["shares_note"]


def test_rows_that_are_passed_over_bring_a_warning_and_many_of_them_no_shares(embedded):
    job = labelled_job(embedded, ROWS)
    rows, path = filled(drawn(embedded, job, n=80)), embedded.folder / "back.csv"
    few = embedded.client.evaluate(job, write_csv(path, [rows[0] | {"gold": ""}, *rows[3:]]))
    assert few["shares"] and few["warnings"][0].startswith("3 rows of")
    half = embedded.client.evaluate(job, write_csv(path, sorted(rows, key=lambda row: row["text"])[:40]))
    assert half["shares"] is None and "passes over" in half["shares_note"]


def test_a_sheet_is_a_sample_of_a_job_with_more_examples_and_not_of_one_with_others(embedded):
    models, rows = Models(embedded), messages(120)
    options = {"model": fake_embedder(embedded.folder / "embedder"), "gold": "topic"}
    first, more, others = (
        models.run(rows, **options, examples=own) for own in (rows[:30], rows[:50], rows[30:60])
    )
    topics = {row["text"]: row["topic"] for row in rows}
    sheet = [row | {"gold": topics[row["text"]]} for row in drawn(embedded, first, n=45)]
    path = write_csv(embedded.folder / "back.csv", sheet)
    assert embedded.client.evaluate(more, path)["shares"]
    assert "former examples" in embedded.client.evaluate(others, path)["shares_note"]


def test_copies_of_a_text_on_which_examples_disagree_are_drawn_and_not_taken_as_known(embedded):
    truths = [*messages(60), *({"text": "it is broken", "topic": "card"} for _ in range(60))]
    truths[60]["topic"] = "login"
    rows = [
        row | {"truth": row["topic"]} | ({} if 45 <= n < 65 else {"topic": ""})
        for n, row in enumerate(truths)
    ]
    job = Models(embedded).run(rows, model=fake_embedder(embedded.folder / "embedder"), gold="topic")
    sheet = filled(drawn(embedded, job, n=50))
    found = embedded.client.evaluate(job, write_csv(embedded.folder / "back.csv", sheet))
    low, high = found["shares"]["card"]["interval"]
    assert low < 79 / 120 < high and "The 20 examples" in found["shares_note"]


def test_the_rows_that_join_a_sample_to_calibrate_it_are_not_drawn(embedded):
    rows = [row | {"known": row["truth"] if number < 60 else ""} for number, row in enumerate(ROWS)]
    job = labelled_job(embedded, rows, sample=40, calibrate="known")
    assert 20 < len(sheet := drawn(embedded, job)) <= 40
    assert all(int(row["text"].partition("#")[2]) >= 60 for row in sheet)


def test_columns_that_were_sorted_apart_are_noticed_in_any_script(embedded):
    job = labelled_job(embedded, [row | {"note": chr(0x430 + n) * 40} for n, row in enumerate(ROWS[:20])])
    rows = filled(drawn(embedded, job))
    mixed = [one | {"note": other["note"]} for one, other in zip(rows, rows[::-1], strict=True)]
    with pytest.raises(Refused, match="sorted"):
        embedded.client.evaluate(job, write_csv(embedded.folder / "back.csv", mixed))


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_only_an_untouched_sheet_is_written_over(embedded, name):
    job = labelled_job(embedded, ROWS[:20])
    path = embedded.folder / name
    for count in (3, 5):
        assert embedded.client.review(job, path, n=count)["rows"] == count
    if name.endswith("csv"):
        first, *others = read_csv(path)
        write_csv(path, [first | {"truth": "mended"}, *others])
    else:
        book = openpyxl.load_workbook(path)
        book.active["C4"] = "card"
        book.save(path)
    for kept in (path, embedded.file(ROWS)):
        before = kept.read_bytes()
        with pytest.raises(Refused, match="is there already"):
            embedded.client.review(job, kept)
        assert kept.read_bytes() == before


def test_cells_stay_text_and_no_gold_label_shows(embedded):
    texts = ["=1+1", "#N/A", "a\x01b_x0041_\r\nc", " 007 "]
    rows = [{"text": "=card 0.9", "note": text, "Gold": "a"} for text in texts]
    job = labelled_job(embedded, rows, labels=["=card", "a, b"])
    embedded.client.review(job, path := embedded.folder / "sheet.xlsx")
    book = openpyxl.load_workbook(path)
    cells = [cell for sheet in book for row in sheet.iter_rows() for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s"}
    again = embedded.client.submit(path, **OPTIONS, labels=["=card", "b"])
    answer_all(embedded, as_told)
    read = [row["request"]["columns"] for row in embedded.finish(again)]
    assert {(row["note"], row["gold"], "Gold" in row) for row in read} == {
        (text, None, False) for text in texts
    }
    assert {row["text"] for row in drawn(embedded, job)} == {"'=card 0.9"}


def test_what_cannot_be_drawn_is_refused(embedded):
    waiting = embedded.submit(ROWS[:5], **OPTIONS, labels=LABELS)
    for options, problem in (
        ({}, "has not finished"),
        ({"unsure": True}, "no row of"),
        ({"n": 0}, "from 1 to"),
        ({"output": "sheet.ods"}, "ends in .xlsx"),
    ):
        with pytest.raises(Refused, match=problem):
            embedded.client.review(waiting, **{"output": embedded.folder / "sheet.csv"} | options)
    assert not (embedded.folder / "sheet.csv").exists()
