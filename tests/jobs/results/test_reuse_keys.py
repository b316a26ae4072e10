"""Stored answers are found by these keys, and a job's repeated rows by these hashes, so neither may change."""

from dataclasses import dataclass, fields, is_dataclass

import pytest

from batchline.engine.requests import Input, Request, Sampling
from batchline.engine.requests.tasks import TASKS, Classify, Embed, Pool, ScorePairs
from batchline.jobs.labelling.questions import asks_of
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.protocol.rows import parse_row
from batchline.jobs.queue.repeats import prompt_hash
from batchline.jobs.results.reuse import answer_key

pytestmark = pytest.mark.quick

TEXT = {"prompt": "é a"}
CHAT = {"messages": [{"role": "user", "content": "Hi", "name": "x"}]}
SAMPLED = {"temperature": 0.7, "seed": 5}
TOOLS = {"tools": [{"type": "function", "function": {"name": name}} for name in "fg"]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CUT = {"truncate_prompt_tokens": 9, "truncation_side": "right"}
LABELS = {"candidate_labels": ["yes", "no"]}
CELLS = {"prompt": "Ticket: <s>", "cell_spans": [[[8, 11]]], "columns": {}}
TEMPLATE = {"template": "Ticket: {{ text }}"}
QUESTIONS = {
    "topic": {"ask": "Topic?", "labels": ["card", "loan"], "calibrate": "blank"},
    "facts": {"ask": "Facts?", "json_schema": {"type": "object"}, "max_tokens": 40},
    "why": {"ask": "Why?"},
}
EVERYTHING = {
    **CHAT, **SAMPLED, **TOOLS, **CUT,
    **{"max_tokens": 30, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1},
    **{"repetition_penalty": 1.5, "logit_bias": {"7": 2}, "n": 2, "best_of": 3, "echo": True, "logprobs": 2},
    **{"stop": ["x"], "stop_token_ids": [4], "ignore_eos": True, "guided_json": {"type": "array"}, "add_bos": True},
    **{"min_tokens": 2, "allowed_token_ids": [4, 5], "bad_words": ["no"], "prompt_logprobs": 1},
    **{"reasoning_effort": "low", "thinking_token_budget": 8, "separate_reasoning": False},
    **{"tool_choice": {"function": {"name": "g"}}, "chat_template_kwargs": {"z": 1, "a": None}},
}  # fmt: skip


def call(url, **body):
    return {"custom_id": "a", "url": f"/v1/{url}", "body": body}


# Each is a row and its job's options.
ROWS = {
    "prompt": (TEXT, {}),
    "prompts": ({"prompt": ["a", "b"], "max_tokens": 16}, {}),
    "tokens": ({"prompt": [[1, 2], [3]], "max_tokens": 5}, {}),
    "greedy with a seed": (TEXT | {"seed": 3}, {}),
    "sampled": (TEXT | SAMPLED, {}),
    "sampled with seed 0": (TEXT | SAMPLED | {"seed": 0}, {}),
    "sampled with a seed as text": (TEXT | SAMPLED | {"seed": "5"}, {}),
    "sampled with no seed": (TEXT | {"temperature": 1}, {}),
    "greedy samples": (TEXT | {"temperature": 0, "n": 3}, {}),
    "scored prompt": (TEXT | {"max_tokens": 0, "echo": True, "logprobs": 0}, {}),
    "choice": (TEXT | {"guided_choice": ["a", "b"]}, {}),
    "pattern": (TEXT | {"structured_outputs": {"regex": "a+"}}, {}),
    "no limit on thinking": (TEXT | {"thinking_token_budget": -1, "top_k": -1}, {}),
    "chat": (CHAT, {}),
    "chat with the default limit stated": (CHAT | {"max_tokens": 4096}, {}),
    "chat that goes on": (CHAT | {"continue_final_message": True, "reasoning_effort": "none"}, {}),
    "image": ({"messages": [{"role": "user", "content": [IMAGE, {"type": "text", "text": "What?"}]}]}, {}),
    "tools": (CHAT | TOOLS, {}),
    "tools not to call": (CHAT | TOOLS | {"tool_choice": "none", "parallel_tool_calls": False}, {}),
    "everything": (EVERYTHING, {}),
    "everything in a template": (
        EVERYTHING | {"columns": {}, "dimensions": 8, "use_activation": False, "top_k": None},
        TEMPLATE | {"generation_config": True},
    ),
    "set and default": (TEXT | {"top_p": 0.3}, {"set": {"top_p": 0.2}, "default": {"stop": "."}}),
    "checkpoint's settings": (TEXT | {"seed": 1}, {"generation_config": True}),
    "checkpoint's settings for samples": (CHAT | {"seed": 1, "n": 2}, {"generation_config": True}),
    "labels": (TEXT | LABELS, {}),
    "labels that ignore the rest": (CHAT | LABELS | SAMPLED | CUT | {"add_bos": True, "stop": "x"}, {}),
    "labels that think": (CHAT | LABELS | {"chat_template_kwargs": {"a": 1, "thinking": True}}, {}),
    "labels of a job": (
        CELLS,
        {"template": "a or b? {{ text }}", "labels": ["a", "b"], "generation_config": True},
    ),
    "template": (CELLS, TEMPLATE),
    "raw template": (CELLS, TEMPLATE | {"raw": True}),
    "template with no cells": (TEXT | {"columns": {}}, TEMPLATE | {"set": {"max_tokens": 7}}),
    "template that may embed": (CELLS, TEMPLATE | {"raw": True, "set": {"dimensions": 8}}),
    "template of pairs": ({"text_1": "q", "text_2": "d", "dimensions": 4}, TEMPLATE | {"query": "q"}),
    "questions": (CELLS, TEMPLATE | {"questions": QUESTIONS, "blank": {"prompt": "Ticket: N/A"}}),
    "sampled questions": (CELLS | SAMPLED, TEMPLATE | {"questions": QUESTIONS}),
    "OpenAI's completion": (call("completions", prompt="a", seed=2), {}),
    "OpenAI's chat": (call("chat/completions", **CHAT, temperature=0, logprobs=True, top_logprobs=3), {}),
    "OpenAI's JSON": (call("chat/completions", **CHAT, seed=1, response_format={"type": "json_object"}), {}),
    "embedding": (call("embeddings", input="a"), {"generation_config": True}),
    "embeddings": (call("embeddings", input=[[1], [2]], dimensions=8, use_activation=False, **CUT), {}),
    "class": (call("classify", input=["a", "b"], **SAMPLED), {}),
    "logits": (call("classify", input="a", use_activation=False, **CUT), {}),
    "scores": (call("score", queries=["q", "r"], documents=["a", "b"], use_activation=False), {}),
    "ranking": (call("rerank", query="q", documents=["a", "b"], top_n=1), {}),
    "native scores": ({"text_1": "q", "text_2": ["a", "b"]}, {}),
    "Titan's bare text": ({"recordId": "a", "modelInput": {"inputText": "a"}}, {"set": {"seed": 1}}),
    "Anthropic's": (
        {
            "custom_id": "a",
            "params": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0},
        },
        {},
    ),
}
# As stored answers have them.
RELEASED = {
    "prompt": (-6511857146863568964, "6d9f1da7e3e1"),
    "prompts": (8089928835532001294, "636601813ca2"),
    "tokens": (8369950153410471617, "86b94aa582bc"),
    "greedy with a seed": (-6511857146863568964, "6d9f1da7e3e1"),
    "sampled": (-8234985521486824597, "f9a44620ea7e"),
    "sampled with seed 0": (-1580545258732048465, "29f10d3c7f52"),
    "sampled with a seed as text": (-8234985521486824597, "f9a44620ea7e"),
    "sampled with no seed": (None, None),
    "greedy samples": (-6511857146863568964, "6d9f1da7e3e1"),
    "scored prompt": (-6511857146863568964, "2911d76aab05"),
    "choice": (-6511857146863568964, "3f04c99e0c6c"),
    "pattern": (-6511857146863568964, "e0bd7e003543"),
    "no limit on thinking": (-6511857146863568964, "6d9f1da7e3e1"),
    "chat": (7228214851666264174, "117dcd553a8a"),
    "chat with the default limit stated": (7228214851666264174, "c2c719d284e6"),
    "chat that goes on": (7228214851666264174, "3859870a6ac0"),
    "image": (-2622900627066926985, "323e8eb57e1e"),
    "tools": (7228214851666264174, "36fe813dac2b"),
    "tools not to call": (7228214851666264174, "c70980b00471"),
    "everything": (56212679236978439, "e28ecadca965"),
    "everything in a template": (56212679236978439, "4a3369fdd2ae"),
    "set and default": (-6511857146863568964, "3e3a377e2ce1"),
    "checkpoint's settings": (-6944201704114047519, "07ac30d6f97b"),
    "checkpoint's settings for samples": (-5240768176433229926, "7c2e5b14b43f"),
    "labels": (-6511857146863568964, "430683837520"),
    "labels that ignore the rest": (7228214851666264174, "c5a75c8e70df"),
    "labels that think": (7228214851666264174, "d3ba2d8ccadf"),
    "labels of a job": (8624299342876236875, "262467b43920"),
    "template": (8624299342876236875, "110c3d7d50c2"),
    "raw template": (8624299342876236875, "5bd7bf390000"),
    "template with no cells": (-6511857146863568964, "28f2d9cac45f"),
    "template that may embed": (8624299342876236875, "bc55203d3fd9"),
    "template of pairs": (4977291134971270464, "2498921fff00"),
    "questions": (8624299342876236875, "e82198a316a9", "9a607bfac01a", "f065fef3bd5a", "dbcb670de81d"),
    "sampled questions": (2852142976861167203, "e82198a316a9", "d66488cc0932", "bcefb3d912b9"),
    "OpenAI's completion": (-7547054965261298059, "486c330a6eae"),
    "OpenAI's chat": (7228214851666264174, "cabb5e77dddf"),
    "OpenAI's JSON": (-5240768176433229926, "46126d6dede4"),
    "embedding": (-1837601427562374727, "f255b6391d8d"),
    "embeddings": (-6010336424749495865, "237f3c43bcdf"),
    "class": (8089928835532001294, "ef3b3d1a3270"),
    "logits": (-1837601427562374727, "52e314a93381"),
    "scores": (2947934834661052524, "45e72bd3fde6"),
    "ranking": (887147159017184445, "4bf8b8274dd8"),
    "native scores": (887147159017184445, "4bf8b8274dd8"),
    "Titan's bare text": (5031148869081034162, "33ffb75b3634"),
    "Anthropic's": (2319794074379901994, "bdc8842fac66"),
}


def keys_of(value, given):
    """The row's hash, and then the start of the key of each of its requests."""
    options = JobOptions(model="m", **given)
    row = parse_row(value, options)
    keys = [answer_key("weights", ask.request, row.seeded) for ask in asks_of(row, options, model_chats=True)]
    return prompt_hash(row.request, row.seeded), *(key and key.hex()[:12] for key in keys)


@pytest.mark.parametrize("name", ROWS)
def test_a_row_has_the_key_and_the_hash_that_it_always_had(name):
    assert keys_of(*ROWS[name]) == RELEASED[name]


def test_only_the_questions_that_no_calibration_reads_are_pruned_and_their_keys_differ():
    question = {"ask": "Topic?", "labels": ["card", "loan"]}
    questions = {"a": question, "b": question | {"calibrate": "gold"}, "c": question | {"calibrate": "blank"}}
    options = JobOptions(model="m", **TEMPLATE, questions=questions, blank={"prompt": "Ticket: N/A"})
    asks = asks_of(parse_row(CELLS, options), options, model_chats=True)
    assert [ask.request.task.prunes for ask in asks] == [True, False, False, False]
    pruned, *full = (answer_key("weights", ask.request, seeded=False) for ask in asks[:3])
    assert pruned != full[0] == full[1]


def test_a_new_parameter_or_task_joins_the_key_and_its_default_keeps_old_keys():
    @dataclass(frozen=True)
    class Wider(Sampling):
        typical_p: float = 1.0

    class Tag(Pool):
        pass

    requests = [Request(), Request(sampling=Wider(typical_p=0.5)), Request(task=Tag())]
    requests += [Request(task=task()) for task in (Embed, Classify, ScorePairs)]
    keys = [answer_key("weights", request, seeded=False) for request in requests]
    assert len(set(keys)) == len(keys)
    assert answer_key("weights", Request(sampling=Wider()), seeded=False) == keys[0]


@pytest.mark.parametrize("task", sorted(TASKS, key=str))
def test_no_field_hides_another_in_the_key(task):
    def names(*kinds):
        for field in (field for kind in kinds for field in fields(kind)):
            yield from names(field.type) if is_dataclass(field.type) else [field.name]

    listed = ["seed", "task", *names(Input, Sampling, task)]
    assert len(set(listed)) == len(listed)
