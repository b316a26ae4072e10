"""Jobs that learn from examples, where a step fails or the examples are untidy."""

import pytest

from batchline.engine.requests.tasks import Embed, Generate
from batchline.jobs import Refused
from batchline.jobs.labelling.learning import rounds
from batchline.jobs.labelling.learning.examples import DEFAULT_EMBEDDER
from batchline.jobs.phases.learning import teaching
from tests.support.learning import TOPICS, Models, fake_embedder, messages, table_of

pytestmark = pytest.mark.quick


@pytest.fixture
def models(embedded):
    return Models(embedded)


@pytest.fixture
def head(tmp_path):
    return {"model": fake_embedder(tmp_path / "embedder"), "examples": messages(45, seed=1), "gold": "topic"}


@pytest.fixture
def few_shot(head):
    return head | {"model": "large", "embedder": head["model"]}


@pytest.mark.parametrize("name", ["out.csv", "out/"])
def test_a_job_that_ends_while_it_learns_keeps_the_old_output(embedded, models, head, few_shot, name):
    output = f"{embedded.folder}/{name}"
    embedded.client.write_results(models.run(messages(6), **head), output)
    before = {path: path.read_bytes() for path in embedded.folder.glob("out*/*" if "/" in name else name)}
    models.fails = lambda request: not isinstance(request.task, Embed)
    job = models.run([*messages(5), {"text": ""}], **few_shot, skip_empty=True)
    assert embedded.client.status(job)["status"] == "failed"
    with pytest.raises(Refused, match="kept as it was"):
        embedded.client.write_results(job, output)
    assert before and all(path.read_bytes() == content for path, content in before.items())


def test_a_row_with_no_vector_fails_and_is_not_asked_without_examples(embedded, models, few_shot):
    rows = messages(30)
    models.fails = lambda request: request.input.prompts == [rows[4]["text"]]
    errors = [row["error"] for row in table_of(embedded, models.run(rows, **few_shot))]
    assert "has no examples" in errors[4] and "made to fail" in errors[4] and not any(errors[:4] + errors[5:])
    assert {len(input.messages) for input in models.scored} == {9}


def test_max_failed_is_a_share_of_the_jobs_own_rows(embedded, models, few_shot):
    lost = few_shot["examples"][0]["text"]
    models.fails = lambda request: lost in (request.input.messages or [{"content": ""}])[-1]["content"]
    job = models.run(messages(6), **few_shot, max_failed=0)
    status = embedded.client.status(job)
    assert (status["status"], status["cross_validation"][0]["rows"]) == ("finished", 44)


@pytest.mark.parametrize("mark", ["NULL", "\\N", "#N/A", "nan"])
def test_a_programs_mark_for_no_value_is_no_label(embedded, models, head, mark):
    rows = [*messages(45, seed=1), *(row | {"topic": mark} for row in messages(9))]
    job = models.run(rows, **head | {"examples": None})
    [report] = embedded.client.status(job)["cross_validation"]
    assert (report["examples"], report["labels"]) == (45, 3)
    assert embedded.client.evaluate(job, "topic")["accuracy"] == report["accuracy"]


def test_na_is_a_label_only_if_the_labels_are_stated(embedded, models, head):
    rows = [*messages(45, seed=1), *(row | {"topic": "NA"} for row in messages(9))]
    with pytest.raises(Refused, match=r"'NA'.* could mean no label.*--labels"):
        models.run(rows, **head | {"examples": None})
    job = models.run(rows, **head | {"examples": None}, labels=[*TOPICS, "NA"])
    assert embedded.client.status(job)["cross_validation"][0]["examples"] == 54


@pytest.mark.parametrize(("skip_empty", "count"), [(False, 45), (True, 30)])
def test_an_example_with_one_empty_cell_counts_if_such_a_row_would_run(
    embedded, models, head, skip_empty, count
):
    known = [row | {"title": "" if number < 15 else "Hi"} for number, row in enumerate(messages(45, seed=1))]
    options = {"examples": [*known, {"title": "", "text": " ", "topic": "card"}], "skip_empty": skip_empty}
    job = models.run(known[-1:], **head | options, template="{{ title }}: {{ text }}")
    assert embedded.client.status(job)["cross_validation"][0]["examples"] == count


def test_the_input_and_the_examples_each_have_their_own_encoding(embedded, models, head, tmp_path):
    (rows := tmp_path / "in.csv").write_text("id,text\n1,café\n", encoding="cp1252")
    (known := tmp_path / "known.csv").write_text("id,text,topic\n1,thé,a\n2,né,b\n", encoding="utf-8")
    models.run(rows, **head | {"examples": known}, encoding="cp1252")
    assert {"café", "thé", "né"} <= set(models.embedded)
    known.write_text("id,text,topic\n1,чай,a\n2,да,b\n", encoding="cp1251")
    with pytest.raises(Refused, match="as in --examples-encoding cp1252"):
        models.run(rows, **head | {"examples": known}, encoding="cp1252")
    models.run(rows, **head | {"examples": known}, encoding="cp1252", examples_encoding="cp1251")
    assert {"чай", "да"} <= set(models.embedded)


def test_a_files_byte_order_mark_comes_before_the_jobs_encoding(embedded, models, head, tmp_path):
    (rows := tmp_path / "in.csv").write_text("text,topic\nthé,a\nné,b\n", encoding="utf-8-sig")
    models.run(rows, **head | {"examples": None}, encoding="cp1252")
    assert {"thé", "né"} <= set(models.embedded)


def test_a_later_file_of_examples_does_not_respell_a_label(embedded, head, tmp_path):
    (first := tmp_path / "first.csv").write_text("text,topic\na,lost_card\nb,loan\n")
    (later := tmp_path / "later.csv").write_text("text,topic\nc,Lost card\nd,Lost card\ne,New\n")
    job = embedded.client.submit(messages(2), **head | {"examples": [first, later]}, template="{{ text }}")
    assert embedded.client.status(job)["options"]["labels"] == ["New", "loan", "lost_card"]


def test_what_each_example_repeats_counts_towards_being_few(embedded):
    options = {"model": "large", "examples": messages(24), "gold": "topic"}
    job = embedded.client.submit(messages(3), template="{{ text }}\n" + "Mind this rule. " * 20, **options)
    assert embedded.client.status(job)["options"]["embedder"] == DEFAULT_EMBEDDER


def test_a_question_without_examples_is_asked_only_of_the_jobs_rows(embedded, models, few_shot, tmp_path):
    (task := tmp_path / "task.toml").write_text("""
        questions.about = { ask = "What about?", gold = "topic" }
        questions.summary.ask = "Sum it up."
    """)
    generated = []
    models.fails = lambda request: isinstance(request.task, Generate) and generated.append(request)
    job = models.run(messages(3), **few_shot, task=task, set={"dimensions": 8})  # the job has `gold` too
    assert [row["summary"] for row in table_of(embedded, job)] == ["free text"] * 3 and len(generated) == 3


def test_a_cascade_of_long_rows_draws_its_lessons_from_fewer(embedded, models, head, monkeypatch):
    monkeypatch.setattr(rounds, "POOL_BYTES", 20_000, raising=False)
    pools, read = [], teaching._Pool.read
    monkeypatch.setattr(teaching._Pool, "read", lambda *given: pools.append(pool := read(*given)) or pool)
    job = models.run(messages(300), model="large", cascade=head["model"], labels=list(TOPICS))
    assert 0 < len(pools[0].entries) < 75 and embedded.client.status(job)["rows"]["succeeded"] == 300


def test_a_label_called_description_is_no_heading(embedded, tmp_path):
    (path := tmp_path / "labels.txt").write_text("name,description,price\n")
    job = embedded.client.submit(messages(3), model="large", template="{{ text }}", labels=f"@{path}")
    assert embedded.client.status(job)["options"]["labels"] == ["name", "description", "price"]
