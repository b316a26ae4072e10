"""What the form's fields mean, and how messages name them."""

import ast
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.jobs.phases.job_options import read_options
from batchline.jobs.protocol.options import JobOptions
from batchline.server.page.field_names import FIELDS, fields_named, reworded
from batchline.server.page.form.copying import form_of
from batchline.server.page.form.fields import JobForm, read_labels, written_labels
from batchline.server.page.form.tasks import text_of_files
from batchline.storage.errors import Refused

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    "typed",
    [
        "card, transfer,\nlogin",
        "card, transfer\nlogin\n",
        "card,\ntransfer,\nlogin,",
        " card ; transfer;login",
        "card\ttransfer\tlogin",
        "card\uff0ctransfer\u3001login",
        '"card", “transfer”,\n\n"login"',
        '["card", "transfer", "login"]',
    ],
)
def test_labels_are_read_however_they_are_separated(typed):
    assert list(read_labels(typed)) == ["card", "transfer", "login"]


def test_quotes_keep_a_label_together():
    assert list(read_labels('"yes, surely"\nno; 5" nail')) == ["yes, surely", "no", '5" nail']


def test_a_line_may_describe_its_label():
    assert read_labels("card: lost, or stolen\nloan, other") == {
        "card": "lost, or stolen",
        "loan": "",
        "other": "",
    }
    assert read_labels('"Lost, stolen": it is gone\nlogin:') == {"Lost, stolen": "it is gone", "login": ""}
    with pytest.raises(Refused, match="no brackets"):
        read_labels("['card', 'login']")
    assert list(read_labels("Topic: card\nTopic: loan")) == ["Topic: card", "Topic: loan"]
    assert list(read_labels('"a: b"\n12:30')) == ["a: b", "12:30"]


TEXTS = st.text('ab :,;"\n[“', min_size=1, max_size=4)


@given(st.dictionaries(TEXTS, st.just("") | TEXTS, min_size=1, max_size=3))
def test_copied_labels_are_read_back_as_they_were(labels):
    assert read_labels(written_labels(labels)) == labels


NULLABLE = {"type": "object", "properties": {"a": {"enum": ["x", None]}}}
ASK = {"model": "m", "template": "\nSay {{ text }} "}
EARLIER_JOBS = [
    *({"task": path, "model": "m"} for path in sorted((ROOT / "examples").rglob("*.toml"))),
    ASK | {"labels": ["a, b", "c"], "calibrate": "blank", "cascade": "small", "agreement": 0.9, "name": "n"},
    ASK | {"set": {"max_tokens": 7, "temperature": 0.5, "guided_json": NULLABLE}, "default": {"top_p": 0.9}},
    ASK | {"raw": True, "skip_empty": True, "quoting": False, "encoding": "latin-1", "seed": 3},
    ASK | {"labels": {"a": "the first, of two", "b": ""}, "gold": "topic", "embedder": "e"},
    ASK | {"questions": {"q": {"ask": "?", "labels": {"a": "the first", "b": ""}, "gold": "topic"}}},
    {"model": "m", "template": "a\r\n{{ text }}", "system": "", "reuse": True},
]


@pytest.mark.parametrize("given", EARLIER_JOBS)
def test_a_form_that_is_copied_from_a_job_gives_its_options(given):
    options = read_options(given).model_copy(update={"documents": False})
    assert form_of(options, {}).options("default", {}) == options


def test_the_model_of_a_copied_pipeline_can_be_changed_in_its_field():
    models = [{}, {"model": "other"}, {}]
    phases = [{"name": f"p{number}", "template": "{{ x }}"} | own for number, own in enumerate(models)]
    form = form_of(read_options({"model": "m", "phases": phases}), {})
    changed = form.model_copy(update={"model": "new"}).options("q", {})
    assert form.model == "m" and [one.model for one in changed.asking] == ["new", "other", "new"]


def test_a_table_is_not_taken_for_a_task():
    with pytest.raises(Refused, match=r"choose one \.toml file"):
        text_of_files({"tickets.csv": b"text\na\n"})


def test_a_copy_names_a_folder_by_its_alias_and_leaves_out_what_the_server_decides():
    options = JobOptions(model="/models/big", queue="urgent", priority=9, sample=5)
    assert form_of(options, {"big": "/models/big"}) == JobForm(model="big")


def test_fields_come_before_the_task_and_before_each_row():
    task = 'model = "a"\nsystem = "Be brief."\nset = { max_tokens = 9, top_k = 3 }'
    form = JobForm(model="b", template="{{ x }}", max_tokens=" 5", temperature="0,5", task=task)
    options = form.options("q", {})
    assert options.overrides == {"model": "b", "max_tokens": 5, "temperature": 0.5, "top_k": 3}
    assert (options.system, options.queue) == ("Be brief.", "q")


def test_a_task_takes_in_the_files_that_are_chosen_with_it():
    task = """template = "{{ text }}"
        questions.topic = { ask = "Which?", labels = "@lists/topics.txt" }
        questions.order = { ask = "What?", schema = "order.json" }"""
    files = {"t.toml": task.encode("utf-16"), "topics.txt": b"card\r\nloan\r\n"}
    with pytest.raises(Refused, match=r"names the file 'order\.json'"):
        JobForm(task=text_of_files(files)).options("q", {})
    files["order.json"] = b'\xef\xbb\xbf{"type": "object", "properties": {"a": {"enum": ["x", null]}}}'
    questions = JobForm(task=text_of_files(files)).options("q", {}).questions
    assert (questions["topic"].labels, questions["order"].json_schema) == (["card", "loan"], NULLABLE)


def messages_in(path):
    """Every text of a module but for its docstrings."""
    tree = ast.parse(path.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in texts if isinstance(node.value, str)]


def test_no_message_about_a_submission_names_a_flag_on_the_page():
    folders = ["jobs/sources", "jobs/protocol", "jobs/phases", "jobs/labelling", "engine/requests"]
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    with_flags = [text for path in paths for text in messages_in(path) if re.search(r"(^|\s)--[a-z]", text)]
    assert len(with_flags) > 30
    assert [text for text in map(reworded, with_flags) if re.search(r"(^|\s)--[a-z]", text)] == []


def test_every_field_that_a_message_can_name_is_in_the_form():
    form = (ROOT / "server/page/templates/new.html").read_text()
    assert [field for field, name in FIELDS.items() if f'("{field}", "{name}"' not in form] == []
    assert fields_named("Without --strict, it runs. Or pass --no-quoting.").keys() == {"task", "quoting"}
    kept = "run `batchline worker --queue q`, on the column '--model'"
    assert reworded(kept) == kept
