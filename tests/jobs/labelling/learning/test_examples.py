"""Jobs that learn from examples, with made-up models that answer in this process."""

import csv
import json
import logging

import numpy as np
import openpyxl
import pytest

from batchline.jobs import Refused
from batchline.jobs.labelling.learning.examples import DEFAULT_EMBEDDER
from batchline.jobs.labelling.learning.heads import unit
from batchline.jobs.phases import sharding
from tests.support.faults.made_up import made_up_vector
from tests.support.learning import TOPICS, Models, fake_embedder, messages, table_of, write_csv

pytestmark = pytest.mark.quick


@pytest.fixture
def models(embedded):
    return Models(embedded)


@pytest.fixture
def embedder(tmp_path):
    return fake_embedder(tmp_path / "embedder")


@pytest.fixture
def examples(tmp_path):
    return write_csv(tmp_path / "examples.csv", messages(45, seed=1))


def accuracy(rows):
    return sum(row["label"] == row["topic"] for row in rows) / len(rows)


def turns(input):
    return [message["content"] for message in input.messages]


def test_a_head_labels_every_row_once_in_order_and_says_how_well(
    embedded, models, embedder, examples, monkeypatch
):
    monkeypatch.setattr(sharding, "WINDOW_ROWS", 25)
    rows = messages(90)
    rows[25:50] = [{"text": " ", "topic": "card"}] * 25
    template = "A long instruction.\nMessage: {{ text }}\nTopic:"
    job = models.run(
        rows, model=embedder, examples=examples, gold="topic", template=template, skip_empty=True
    )
    results, status = table_of(embedded, job), embedded.client.status(job)
    assert [row["text"] for row in results] == [row["text"] for row in rows]
    assert list(results[0]) == ["text", "topic", "label", "label_confidence", "error"]
    assert accuracy(results[:25] + results[50:]) > 0.9 and not any(row["label"] for row in results[25:50])
    assert (status["rows"]["total"], status["rows"]["succeeded"], status["rows"]["skipped"]) == (90, 90, 25)
    assert sorted(models.embedded) == sorted(
        [*TOPICS, *(row["text"] for row in messages(45, 1) + rows[:25] + rows[50:])]
    )
    [report] = status["cross_validation"]
    assert (report["method"], report["examples"], report["labels"]) == ("head", 45, 3)
    assert report["interval"][0] < 0.9 < report["accuracy"]
    assert embedded.client.usage()[0]["rows"] == 65


def test_the_inputs_own_gold_rows_are_answered_without_themselves(embedded, models, embedder):
    rows = messages(90, telling=0)  # which only learning by heart would get right
    rows += [row | {"text": f" {row['text'].upper()}", "topic": ""} for row in rows]
    job = models.run(rows, model=embedder, gold="Topic")
    results = table_of(embedded, job)
    [report] = embedded.client.status(job)["cross_validation"]
    assert accuracy(results[:90]) == report["accuracy"] < 0.5
    assert [row["label"] for row in results[90:]] == [row["label"] for row in results[:90]]
    measured = embedded.client.evaluate(job, "topic")
    assert measured["accuracy"] == report["accuracy"] and not measured["shares"]


def test_with_no_examples_a_row_gets_the_label_whose_description_or_name_is_nearest(
    embedded, models, embedder
):
    labels = {"A": TOPICS["card"], "B": TOPICS["loan"], "locked_password": None}
    job = models.run(rows := messages(30), model=embedder, labels=labels)
    names = np.array([made_up_vector(text) for text in (TOPICS["card"], TOPICS["loan"], "locked password")])
    cosines = (
        np.array([made_up_vector(row["text"]) for row in rows]) @ names.T / np.linalg.norm(names, axis=1)
    )
    assert [row["label"] for row in table_of(embedded, job)] == [
        list(labels)[place] for place in cosines.argmax(1)
    ]
    assert embedded.client.status(job)["cross_validation"] == []


def test_a_prompt_shows_the_four_nearest_other_examples_with_the_most_telling_last(
    embedded, embedder, examples
):
    models = Models(embedded, teacher=lambda request: request.input.messages[-2]["content"])
    known = messages(45, seed=1)
    rows = [*messages(20), known[7] | {"text": known[7]["text"].title()}]
    options = {"model": "large", "embedder": embedder, "system": "Sort.", "template": "Ticket: {{ text }}"}
    job = models.run(rows, examples=examples, gold="topic", **options)
    assert len(models.scored) == 45 + 21
    vectors = unit(np.array([made_up_vector(row["text"]) for row in known]))
    asked = {turns(input)[-1]: turns(input) for input in models.scored[45:]}
    for row in rows:
        own = unit(np.array(made_up_vector(row["text"])))
        others = [place for place, one in enumerate(known) if one["text"] != row["text"].lower()]
        centres = {
            topic: unit(sum(vectors[at] for at in others if known[at]["topic"] == topic)) for topic in TOPICS
        }
        four = sorted(others, key=lambda at: vectors[at] @ own)[-4:]
        nearest = [
            known[at] for at in sorted(four, key=lambda at: (vectors[at] + centres[known[at]["topic"]]) @ own)
        ]
        expected = [text for one in nearest for text in (f"Ticket: {one['text']}", one["topic"])]
        expected[0] = f"Answer with one of: card, loan, login.\n\n{expected[0]}"
        assert asked[f"Ticket: {row['text']}"] == ["Sort.", *expected, f"Ticket: {row['text']}"]
    [report] = embedded.client.status(job)["cross_validation"]
    held_out = [
        turns(input)[-2] == known[int(turns(input)[-1].rpartition("x")[2])]["topic"]
        for input in models.scored[:45]
    ]
    assert (report["method"], report["accuracy"]) == ("nearest examples", sum(held_out) / 45)
    # The model itself is certain of every row.
    confidences = [float(row["label_confidence"]) for row in table_of(embedded, job)]
    assert confidences == pytest.approx([(sum(held_out) + 1) / 47] * 21, abs=0.03)


def test_examples_that_do_not_fit_the_context_are_left_out(embedded, models, embedder, examples):
    rows = [{"text": "card pin " * count} for count in (1, 40, 99)]  # of a context of 200 words
    models.run(rows, model="large", embedder=embedder, examples=examples, gold="topic")
    by_length = sorted(models.scored[45:], key=lambda input: len(turns(input)[-1]))
    assert [len(input.messages) // 2 for input in by_length] == [4, 1, 0]


def test_few_examples_are_one_prefix_and_need_no_embedder(embedded):
    models = Models(embedded, chats=False)
    known = messages(9, seed=1)
    job = models.run([*messages(5), known[0]], model="large", examples=known, gold="topic")
    *prompts, own = sorted((input.prompts[0] for input in models.scored[9:]), key=len, reverse=True)
    [prefix] = {prompt.rpartition("\n\n")[0] for prompt in prompts}
    assert sorted(prefix.split("\n\n")) == sorted(f"{one['text']}\nLabel: {one['topic']}" for one in known)
    assert own.count(known[0]["text"]) == 1 and own.endswith(f"{known[0]['text']}\nLabel:")
    status = embedded.client.status(job)
    assert not models.embedded and status["cross_validation"][0]["method"] == "shared examples"
    many = embedded.client.submit(
        known, model="large", template="{{ text }}", examples=messages(25), gold="topic"
    )
    assert embedded.client.status(many)["options"]["embedder"] == DEFAULT_EMBEDDER


def test_each_question_of_a_task_has_its_own_examples(embedded, models, embedder, tmp_path):
    moods = [{"text": f"{word} {number}", "mood": word} for word in ("calm", "angry") for number in range(10)]
    write_csv(tmp_path / "moods.csv", moods)
    write_csv(tmp_path / "topics.csv", messages(45, seed=1))
    (task := tmp_path / "task.toml").write_text("""
        template = "{{ text }}"
        examples = "topics.csv"
        questions.about = { ask = "What about?", gold = "topic" }
        questions.tone = { ask = "What mood?", gold = "mood", examples = "moods.csv" }
    """)
    rows = [{"text": "angry angry card pin chip"}, {"text": "calm calm loan borrow debt"}]
    results = table_of(embedded, models.run(rows, task=task, model=embedder))
    assert [(row["about"], row["tone"]) for row in results] == [("card", "angry"), ("loan", "calm")]
    assert models.embedded.count(rows[0]["text"]) == 1

    task.write_text(task.read_text() + 'questions.summary.ask = "Sum it up."')
    job = models.run(rows, task=task, model="large", embedder=embedder)
    assert table_of(embedded, job)[0]["summary"] == "free text"
    assert [one["question"] for one in embedded.client.status(job)["cross_validation"]] == ["about", "tone"]
    for input in models.scored:
        answers = set(turns(input)[1::2])
        assert answers and answers <= (
            set(TOPICS) if turns(input)[-1].endswith("What about?") else {"calm", "angry"}
        )
    with pytest.raises(Refused, match="every question needs labels"):
        models.run(rows, task=task, model=embedder)


def test_examples_as_people_save_them_teach_the_same(embedded, models, embedder, examples, tmp_path):
    known = messages(45, seed=1)
    typed = [
        {"Topic": row["topic"].upper() + " " if number < 3 else row["topic"], "Text": row["text"]}
        for number, row in enumerate(known)
    ]
    write_csv(
        path := tmp_path / "typed.csv", [*typed[:30], {"Topic": "", "Text": "undecided"}], delimiter=";"
    )
    path.write_text(f"Our examples\n\n{path.read_text()}\n;\n", encoding="utf-16")
    book = openpyxl.Workbook()
    for cells in [["text", "gold"], *(row.values() for row in known[25:])]:
        book.active.append(list(cells))
    book.save(tmp_path / "sheet.xlsx")
    clean, saved = (
        table_of(embedded, models.run(messages(20), model=embedder, examples=files, gold="topic"))
        for files in (examples, [path, tmp_path / "sheet.xlsx"])
    )
    assert saved == clean


def test_a_filled_in_review_sheet_teaches_its_gold_and_its_rows_count_as_examples(
    embedded, models, embedder, examples
):
    rows = [row | {"text": f"@bank {row['text']}"} for row in messages(30)]
    options = {"model": embedder, "labels": list(TOPICS)}
    embedded.client.review(models.run(rows, **options), sheet := embedded.folder / "sheet.csv", n=12)
    drawn = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert drawn[0]["text"].startswith("'@") and drawn[0]["topic"]
    write_csv(sheet, [row | {"gold": f"true {row['topic']}"} for row in drawn])
    job = models.run(rows, model=embedder, examples=sheet, gold="topic")
    assert {row["label"] for row in table_of(embedded, job)} <= {f"true {topic}" for topic in TOPICS}
    assert embedded.client.review(job, embedded.folder / "more.csv", n=30)["rows"] == 18


def test_doubtful_examples_are_pointed_out(embedded, embedder, caplog):
    known = [*messages(30), {"text": "a slip", "topic": "crad"}, {"text": "", "topic": "card"}]
    options = {"model": embedder, "template": "{{ text }}", "examples": known, "gold": "topic"}
    with caplog.at_level(logging.WARNING):
        embedded.client.submit(messages(3), **options)
        embedded.client.submit(messages(3), labels="card,loan,other", **options)
    assert "only one example has 'crad'" in caplog.text and "examples.jsonl:32: text is empty" in caplog.text
    assert "11 examples are left out" in caplog.text and "no example has 'other'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gold": "topik"}, "has no column 'topik'. Its columns are 'text', 'topic'"),
        ({"gold": None}, "with --gold"),
        ({"examples": "missing.csv"}, "missing.csv"),
        ({"examples": [{"words": "a", "topic": "card"}]}, "needs the column 'text'"),
        ({"examples": messages(1)}, "only the label 'card'"),
        ({"examples": [{"text": "a", "topic": ["card", "loan"]}]}, "several values"),
        ({"examples": [{"text": "a", "topic": n} for n in range(1001)]}, "over 1,000 different labels"),
        ({"labels": "yes,no"}, "none of the labels, but 'card'"),
        ({"template": "{{ text }} {{ topic }}"}, "holds the answers"),
        ({"template": None}, "examples need"),
        ({"calibrate": "blank"}, "Leave --calibrate out"),
        ({"embedder": "another"}, "one embedder"),
        ({"cascade": "small"}, "needs no --cascade"),
        ({"model": "large", "embedder": "e", "examples": None, "gold": None}, "goes with --examples"),
        ({"template": None, "phases": [{"name": "a", "template": "{{ text }}"}]}, "cannot have examples"),
    ],
)
def test_a_mistake_is_refused_by_name_and_makes_no_job(embedded, embedder, examples, options, message):
    usual = {"model": embedder, "template": "{{ text }}", "examples": examples, "gold": "topic"}
    with pytest.raises(Refused, match=message):
        embedded.client.submit(messages(3), **usual | options)
    assert embedded.client.list() == []


def test_changed_examples_make_another_job(embedded, embedder, examples, tmp_path):
    options = {"model": embedder, "template": "{{ text }}", "examples": examples, "gold": "topic", "key": "k"}
    assert embedded.client.submit(messages(3), **options) == embedded.client.submit(messages(3), **options)
    write_csv(tmp_path / "examples.csv", messages(44))
    with pytest.raises(Refused, match="Use a new key"):
        embedded.client.submit(messages(3), **options)


@pytest.mark.parametrize("model", ["embedder", "large"])
def test_a_job_that_is_cancelled_at_any_step_has_every_row_and_goes_on_to_the_same_results(
    embedded, models, embedder, examples, model
):
    options = {
        "model": embedder if model == "embedder" else model,
        "embedder": embedder,
        "examples": examples,
    }
    options |= {"gold": "topic", "template": "{{ text }}"}
    unbroken = table_of(embedded, models.run(rows := messages(6), **options))
    job, steps = embedded.client.submit(rows, **options), set()
    while (status := embedded.client.status(job))["status"] != "finished":
        steps.add(status["preparing"] and status["preparing"]["step"])
        embedded.client.cancel(job)
        so_far = table_of(embedded, job)
        assert [row["text"] for row in so_far] == [row["text"] for row in rows] and status["rows"][
            "total"
        ] == 6
        assert all(
            row == whole or "cancelled" in row["error"] for row, whole in zip(so_far, unbroken, strict=True)
        )
        assert embedded.client.retry(job)
        assert models.step()
    assert table_of(embedded, job) == unbroken and "embedding the examples" in steps


def test_an_embedder_that_fails_stops_the_job_and_a_retry_labels_the_rows(
    embedded, models, embedder, examples
):
    models.fails = lambda request: True
    job = models.run(rows := messages(9), model=embedder, examples=examples, gold="topic")
    assert "the examples have no vectors, since made to fail" in embedded.client.status(job)["error"]
    models.fails = lambda request: request.input.prompts == [rows[4]["text"]]
    for failed in (1, 0):
        embedded.client.retry(job)
        models.drain()
        assert embedded.client.status(job)["rows"]["failed"] == failed
        models.fails = lambda request: False
    assert accuracy(table_of(embedded, job)) == 1


def test_a_schedule_learns_from_its_file_as_it_is_at_each_tick(
    embedded, models, embedder, examples, tmp_path
):
    path = write_csv(tmp_path / "in.csv", messages(6))
    options = {"model": embedder, "template": "{{ text }}", "examples": examples, "gold": "topic"}
    embedded.client.add_schedule("nightly", path, cron="@daily", **options)
    write_csv(tmp_path / "examples.csv", [row | {"topic": row["topic"] + "s"} for row in messages(30, 1)])
    [job] = embedded.client.run_schedule("nightly")["jobs"]
    models.drain()
    assert [row["label"] for row in table_of(embedded, job)] == ["cards", "loans", "logins"] * 2


def test_a_cascade_learns_from_the_large_model_and_asks_it_no_row_twice(embedded, embedder, monkeypatch):
    monkeypatch.setattr(sharding, "WINDOW_ROWS", 500)
    rows = messages(1200, telling=2)
    truth = {row["text"]: row["topic"] for row in rows}
    models = Models(embedded, teacher=lambda request: truth[turns(request.input)[-1].partition("\n")[0]])
    models.fails = lambda request: request.input.prompts == [rows[5]["text"]]  # so it has no vector
    job = models.run(
        [*rows, {"text": ""}], model="large", cascade=embedder, labels=list(TOPICS), skip_empty=True, seed=3
    )
    *results, skipped = table_of(embedded, job)
    status = embedded.client.status(job)
    decision, large = status["cascade"], [row for row in results if row["answered_by"] == "large"]
    assert [row["text"] for row in results] == list(truth) and not skipped["label"] and results[5] in large
    assert (status["status"], status["rows"]["total"], status["rows"]["succeeded"]) == (
        "finished",
        1201,
        1201,
    )
    assert len(models.scored) == len(large) == round(1200 * (1 - decision["saved"])) and accuracy(large) == 1
    assert decision["saved"] > 0.6 and decision["taught"] > 100 and 0.95 <= accuracy(results) < 1


@pytest.mark.parametrize("small", ["embedder", "small"])
@pytest.mark.parametrize("count", [1, 150])
def test_a_cascades_large_model_sees_examples(embedded, models, embedder, examples, small, count):
    options = {
        "model": "large",
        "embedder": embedder,
        "examples": examples,
        "gold": "topic",
        "agreement": 0.8,
    }
    job = models.run(messages(count), cascade=embedder if small == "embedder" else small, **options)
    assert all(row["label"] for row in table_of(embedded, job)) and embedded.client.status(job)["cascade"]
    assert {len(input.messages) for input in models.scored} == {9}


@pytest.mark.parametrize(
    "text",
    [
        'label,description\ncard,"Lost, or broken"\nloan,\n',
        "Our labels\r\n\r\nCategory;Description\r\ncard;Lost, or broken\r\n;\r\nloan\r\n",
        json.dumps({"card": "Lost, or broken", "loan": None}),
    ],
)
def test_descriptions_come_from_a_table_or_a_mapping_and_go_into_the_prompt(models, tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    models.run([{"text": "a card loan"}], model="large", labels=f"@{tmp_path}/labels.txt")
    assert turns(models.scored[0]) == ["a card loan\nAnswer with one of:\n- card: Lost, or broken\n- loan"]
