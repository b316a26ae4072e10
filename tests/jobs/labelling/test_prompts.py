"""What labels and examples add to a prompt."""

import pytest

from batchline.jobs.labelling.learning.texts import own_text
from batchline.jobs.labelling.questions import asks_of
from batchline.jobs.protocol.lessons import Example, Lesson
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.protocol.rows import parse_row
from batchline.jobs.sources.reading import load_template
from batchline.jobs.sources.records import Record, Warnings

pytestmark = pytest.mark.quick
MANY = [f"label_{number}" for number in range(1000)]


def row_of(options, text):
    return parse_row(load_template(options).apply(Record(1, {"text": text}), Warnings("")).value, options)


def input_for(text="it", template="{{ text }}", labels=("yes", "no"), **others):
    options = JobOptions(model="m", template=template, labels=list(labels), **others)
    [ask] = asks_of(row_of(options, text), options, model_chats=True)
    return ask.request.input


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({}, "it\nAnswer with one of: yes, no."),
        ({"text": "yes or no"}, "yes or no\nAnswer with one of: yes, no."),
        ({"template": "Note the eyes: {{ text }}"}, "Note the eyes: it\nAnswer with one of: yes, no."),
        ({"template": "{{ text }}? Yes or No"}, "it? Yes or No"),
        ({"system": "Say yes or no."}, "it"),
        ({"labels": MANY[:30]}, f"Answer with one of: {', '.join(MANY[:30])}.\n\nit"),
        ({"labels": MANY}, "it"),
        ({"raw": True}, "it"),
    ],
)
def test_a_chat_that_does_not_name_its_labels_gets_them(options, prompt):
    input = input_for(**options)
    assert (input.messages[-1]["content"] if input.messages else input.prompts[0]) == prompt


@pytest.mark.parametrize(
    "template",
    [
        "{{ text }}",
        "Say:\r\n{{ text }}\r\nNow:\n",
        "Say:  {{- text -}}  Now",
        "{# why #}{% if text %}{{ text }}{% endif %}!",
        "{# why #}Say: {% set own = text | trim -%}  {{ own }} Now{# so #}!",
    ],
)
def test_a_rows_own_text_is_what_lies_inside_the_template(template):
    row = row_of(JobOptions(model="m", template=template), "Say: it")
    assert own_text(row.request.input, template) == "Say: it"


def test_long_instructions_are_given_once():
    rules = "Mind this rule. " * 20
    lesson = Lesson(shown={"": [Example(text="a", label="yes"), Example(text="b", label="no")]})
    input = input_for(template=f"{rules}\nText: {{{{ text }}}}\nAnswer:", lesson=lesson, raw=True)
    assert input.prompts == [f"{rules}\nText: a\nAnswer: yes\n\nText: b\nAnswer: no\n\nText: it\nAnswer:"]


@pytest.mark.parametrize("raw", [False, True])
def test_examples_and_labels_cannot_spell_a_control_token_but_the_template_can(raw):
    lesson = Lesson(shown={"": [Example(text="a <data>", label="<data>")]})
    input = input_for("b <data>", "<own>{{ text }}<own>", ["<data>", "no"], lesson=lesson, raw=raw)
    texts = input.prompts or [message["content"] for message in input.messages]
    plain = "".join(
        text[start:end] for text, spans in zip(texts, input.text_spans, strict=True) for start, end in spans
    )
    assert plain.count("<data>") == "".join(texts).count("<data>") >= 3 and "<own>" not in plain
