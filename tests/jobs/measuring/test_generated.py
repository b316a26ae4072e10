"""Generated answers are judged by a pattern, as numbers, field by field and over several samples."""

import itertools
import json

import pytest

from batchline.jobs import Refused
from batchline.jobs.labelling.statistics import pass_at_k
from batchline.jobs.measuring.values import Extractor, canonical
from tests.support.measured import OPTIONS, answer_all, read_csv, saying, write_csv

pytestmark = pytest.mark.quick
NUMBER = r"-?\$?\d[\d,.]*"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": ["integer", "null"]},
        "pets": {"type": "array", "items": {"type": "string"}},
        "home": {"type": "object", "properties": {"owned": {"type": "boolean"}}},
    },
}


def echoing_job(site, rows, **options):
    """Run a job whose samples are the parts of each row's text, between bars."""
    job = site.submit(rows, **OPTIONS | options)
    answer_all(site, lambda request: saying(*request.input.prompts[0].split("|")))
    return job


def test_numbers_are_equal_however_they_are_written_and_only_then():
    groups = [
        ["1,000", "1000", "1000.00", "$1,000.", "1e3", 1000, 1000.0, "+1000", "1000 €"],
        ["18", "18.0", "$18", "\\$18", " 18, ", "18%", "36/2"],
        ["-18", "−18", "-$18", "$-18"],
        ["0.5", ".5", "1/2", 0.5],
        ["0", "-0.0"],
        ["Paris", " paris"],
        [["a", 1], ["1.0", "A"]],
        *(
            [one]
            for one in [
                "1,5",
                "15",
                "1.5",
                "1.000",
                "007",
                "7",
                "1/0",
                "1,0000",
                "10000",
                "9" * 40,
                "9" * 39 + "8",
            ]
        ),
    ]
    forms = [set(map(canonical, group)) for group in groups]
    assert [len(own) for own in forms] == [1] * len(groups) and len(set.union(*forms)) == len(groups)


@pytest.mark.parametrize(
    ("pattern", "gold", "result"),
    [
        (r"answer is (\d+)", "2 * 9 = <<2*9=18>>18 eggs\n#### 18", "18"),
        (r"\d+", "500 + 500\n#### 1,000", "1,000"),
        (r"\d+", "1,000", "1,000"),
        (r"\((\w)\)|is (\w)", "Not (A). It is C", "C"),
        (r"is (\w)", "Because.\n#### B", "B"),
        (r"is (\w)", "B", "B"),
    ],
)
def test_a_gold_answer_may_be_worked_out_or_stand_alone(pattern, gold, result):
    assert Extractor(pattern).from_gold(gold) == result


def test_pass_at_k_is_the_share_of_all_draws_with_a_right_answer():
    for right, k in itertools.product(range(7), range(1, 7)):
        draws = list(itertools.combinations([True] * right + [False] * (6 - right), k))
        assert pass_at_k(6, right, k) == pytest.approx(sum(map(any, draws)) / len(draws))


def test_answers_are_extracted_and_every_sample_counts(embedded):
    rows = [
        {"text": "3 + 15 is $18.|18.0|19", "gold": "3 + 15 = <<3+15=18>>18\n#### 18"},
        {"text": "No idea|1,000|5", "gold": 1000},
        {"text": "7, not 8|9|-7", "gold": "7"},
        {"text": "1|1|1", "gold": ""},
    ]
    job = echoing_job(embedded, rows, set={"n": 3, "temperature": 1})
    found = embedded.client.evaluate(job, extract=NUMBER)
    assert (found["rows"], found["accuracy"], found["unmatched"]) == (3, pytest.approx(1 / 3), 1)
    assert found["pass_at_k"] == pytest.approx({"1": 1 / 3, "2": (1 + 2 / 3) / 3, "3": 2 / 3})
    assert [(one["gold"], one["label"]) for one in found["mistakes"]] == [("1000", "(no match)"), ("7", "8")]
    shown = embedded.cli("evaluate", job, "--extract", NUMBER)
    assert "pass@1: 33.3%, pass@2: 55.6%, pass@3: 66.7%" in shown.stdout
    assert "(no match)  No idea|1,000|5" in shown.stdout
    assert "finds nothing in 1 answers" in shown.stderr
    with pytest.raises(Refused, match="not a valid regular expression"):
        embedded.client.evaluate(job, extract="(")


def test_answers_too_varied_to_be_labels_are_still_judged(embedded, monkeypatch):
    for module in ("labelling.judging", "measuring.evaluation", "measuring.marking", "measuring.shares"):
        monkeypatch.setattr(f"batchline.jobs.{module}.MAX_CLASSES", 15)
    long = "x" * 3000
    rows = [{"text": f"Town {number}", "gold": f"TOWN {number + number % 2}"} for number in range(100)]
    found = embedded.client.evaluate(echoing_job(embedded, [{"text": f"{long}a", "gold": f"{long}b"}, *rows]))
    assert (found["kind"], found["accuracy"]) == ("text", 50 / 101)
    assert found["confusion"] is found["shares"] is found["pass_at_k"] is None


def test_each_field_of_a_schema_is_judged_wherever_its_gold_is(embedded):
    def person(name, age, pets, owned):
        return {"name": name, "age": age, "pets": pets, "home": {"owned": owned}}

    said = [
        person("Ann", 30, ["cat", "dog"], True),
        person("Bo", 7, [], True),
        person("Cy", 9, ["ant"], False),
    ]
    golds = [person("ann", 30.0, ["dog", "cat"], True), person("Bo", None, [], False), {"name": "Di"}]
    typed = [("ann", "30.0", "dog, cat", "yes"), ("Bo", "null", "[]", "FALSE"), ("Di", "", "", "")]
    names = ["name", "age", "pets", "home_owned"]
    rows = [
        {"text": json.dumps(answer), "gold": gold, "as_text": json.dumps(gold), "name": gold["name"]}
        | {f"True {name}": cell for name, cell in zip(names, cells, strict=True)}
        for answer, gold, cells in zip(said, golds, typed, strict=True)
    ]
    job = echoing_job(embedded, rows, set={"guided_json": PERSON})
    sheet = embedded.folder / "sheet.csv"
    assert embedded.client.review(job, sheet)["columns"] == [f"gold_{name}" for name in names]
    write_csv(
        sheet, [row | {f"gold_{name}": row[f"True {name}"] for name in names} for row in read_csv(sheet)]
    )
    for gold in ("gold", "as_text", "true", "true {field}", sheet):
        found = embedded.client.evaluate(job, gold)
        figures = {name: (one["rows"], one["accuracy"]) for name, one in found["fields"].items()}
        assert figures == {"name": (3, 2 / 3), "age": (2, 0.5), "pets": (2, 1), "home_owned": (2, 0.5)}
        assert (found["accuracy"], [one["line"] for one in found["mistakes"]]) == (1 / 3, [2, 3])
    assert list(embedded.client.evaluate(job, "name")["fields"]) == ["name"]
    assert "home_owned  50.0%" in embedded.cli("evaluate", job).stdout
    with pytest.raises(Refused, match="no column 'truth'"):
        embedded.client.evaluate(job, "truth")


def test_compare_pairs_rows_by_a_key(embedded):
    firsts = [{"id": number, "text": f"It is {number % 4}.", "gold": number % 2} for number in range(12)]
    seconds = [{"ID": f"{number} ", "text": f"Voilà {number % 2}.0"} for number in range(13, 1, -1)]
    one, other = echoing_job(embedded, firsts), echoing_job(embedded, [*seconds, {"ID": "", "text": "1"}])
    with pytest.raises(Refused, match="--key COLUMN"):
        embedded.client.compare(one, other)
    found = embedded.client.compare(one, other, key="id", gold="gold", extract=NUMBER)
    assert (found["rows"], found["unpaired"], found["agreement"]) == (10, [2, 3], 0.4)
    assert found["accuracies"] == [0.4, 1] and found["test"]["p_value"] == pytest.approx(2 / 2**6)
    assert [found["differences"][0][name] for name in ("line", "labels")] == [12, ["3", "1"]]
    shown = embedded.cli("compare", one, other, "--key", "id").stdout
    assert "2 rows of the first job and 3 of the second have no partner" in shown

    repeated = echoing_job(embedded, [*firsts, {"id": 3.0, "text": "again"}])
    for jobs in ((one, repeated), (repeated, one)):
        with pytest.raises(Refused, match=f"{repeated} has '3' in 'id' on both line 4 and line 13"):
            embedded.client.compare(*jobs, key="id")
    with pytest.raises(Refused, match=f"{other} has no column 'gold'"):
        embedded.client.compare(echoing_job(embedded, firsts[:2]), other, key="gold")


def test_answers_that_are_of_no_use_do_not_agree(embedded):
    jobs = [
        echoing_job(embedded, [{"text": "none", "id": key}, {"text": "it is 4", "id": "8"}])
        for key in ("7", "7.0")
    ]
    found = embedded.client.compare(*jobs, extract=NUMBER, key="id")
    assert (found["rows"], found["agreement"]) == (2, 0.5) and "no match" in found["warnings"][0]


def test_a_mark_for_no_value_is_no_gold_answer(embedded):
    job = echoing_job(embedded, [{"text": "4", "gold": gold} for gold in ("4", "NaN", "#N/A")])
    assert embedded.client.evaluate(job)["rows"] == 1


def test_gold_objects_are_read_in_any_letter_case_and_the_unreadable_are_counted(embedded):
    golds = ['{"Name": "3.10"}', '{"name": "3.1"}', "{'name': 'x'}", '{"name": "3.1", "nmae": "x"}']
    rows = [{"text": '{"name": "3.1"}', "gold": gold} for gold in golds]
    found = embedded.client.evaluate(echoing_job(embedded, rows, set={"guided_json": PERSON}))
    assert (found["rows"], found["accuracy"]) == (3, 2 / 3) and found["warnings"][0].startswith("2 cells")
