"""Every label's share is transformers' own, from a whole forward pass over the prompt and that label."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
from scipy import special

from batchline.engine.options import POLICIES
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.engine.requests import LOWEST_LOGPROB
from batchline.engine.scheduling.scheduler import Scheduler
from tests.support.bits import LocalEngine, answers, model_at
from tests.support.chats import make_chat_model
from tests.support.ranks import PAGED_PATH, SMOL, checkpoint
from tests.support.reference import long_unless, reference_logprobs
from tests.support.requests import for_labels, request_of

LABELS = ["the", "the river", "the river bank", "the market", "a", "positive or negative", "é<s>"]
MANY = [one + other for one in ("a", "b", "c", "no", "the ", "zq") for other in ("x", "xy", "yzx", "z7x7")]


def brute_force(folder, prompt, spellings):
    """Each text that goes on from the prompt counts for one label only: the longest that it starts with."""
    shares = {}
    for one in sorted(map(tuple, spellings), key=len, reverse=True):
        logprobs = reference_logprobs(folder, [*prompt, *one])[len(prompt) - 1 : -1]
        longer = sum(share for other, share in shares.items() if other[: len(one)] == one)
        shares[one] = math.exp(logprobs[range(len(one)), list(one)].double().sum()) - longer
    return [math.log(shares[tuple(one)]) for one in spellings]


def assert_scores(result, expected, labels=LABELS):
    [choice] = result["choices"]
    among_labels = dict(zip(labels, special.log_softmax(expected), strict=True))
    assert choice["label_logprobs"] == pytest.approx(among_labels, abs=1e-3)
    assert (choice["text"], choice["finish_reason"]) == (labels[expected.index(max(expected))], "stop")


def assert_shares(result, expected, labels=LABELS):
    """Return how many labels were pruned."""
    scores = result["choices"][0]["label_logprobs"]
    assert [math.exp(scores[label]) for label in labels] == pytest.approx(special.softmax(expected), abs=1e-4)
    return list(scores.values()).count(LOWEST_LOGPROB)


@pytest.fixture
def steps(monkeypatch):
    """Collect the steps of the engines in this process."""
    seen, run_step = [], StageRunner._run_step

    def watched(runner, step, hidden):
        seen.append(step)
        run_step(runner, step, hidden)

    monkeypatch.setattr(StageRunner, "_run_step", watched)
    return seen


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", 2, {"max_batch_tokens": 5}),
        ("qwen3.5", 2, {"max_batch_tokens": 5}),
        ("mistral", 1, {"kv_cache": 20 * 4 * 4096}),  # so its windows free their pages
        ("falcon", 1, {}),
        long_unless(False, "llama", 3, {}),
        long_unless(False, "llama", 1, {"kv_cache": 30 * 4 * 4096}),
        long_unless(False, "gemma4", 2, {}),
        long_unless(False, "granite4", 1, {}),
    ],
    ids=str,
)
def test_labels_of_prompts_match_transformers(ranks, tiny, family, size, options):
    folder = tiny(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    longest = 400 if "kv_cache" in options else 48
    prompts = [[2 + at * 7 % 350 for at in range(length)] for length in (1, 16, 17, 33, longest, longest)]
    generating = request_of(prompts=[prompts[3]], max_tokens=9, ignore_eos=True)
    rows = [
        for_labels(request_of(prompts=[one]), LABELS, prunes) for one in prompts for prunes in (False, True)
    ]
    *results, generated = ranks(size).run(folder, [*rows, generating], **options)
    assert (ranks(size).path == PAGED_PATH) == (family != "falcon")
    spellings = tokenizer(LABELS, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    for prompt, full, pruned in zip(prompts, results[::2], results[1::2], strict=True):
        assert_scores(full, expected := brute_force(folder, prompt, spellings))
        assert assert_shares(pruned, expected)
    assert len(generated["choices"][0]["token_ids"]) == 9


def test_a_step_scores_many_branches_and_each_node_once(tiny, steps):
    folder, prompt = tiny(), list(range(2, 23))
    spellings = transformers.AutoTokenizer.from_pretrained(folder)(MANY, add_special_tokens=False)[
        "input_ids"
    ]
    nodes = {tuple(one[:length]) for one in spellings for length in range(len(one))}
    expected = brute_force(folder, prompt, spellings)

    def run(prunes):
        [result] = LocalEngine().run(
            model_at(folder), [for_labels(request_of(prompts=[prompt]), MANY, prunes)]
        )
        own = [step for step in steps if step.head.logprobs.looked_up]
        steps.clear()
        tokens = sum(len(step.batch.tokens) for step in own) - len(prompt)
        return result, len(own), tokens, sum(len(step.batch.wanted) for step in own)

    result, count, tokens, logits = run(prunes=False)
    assert_scores(result, expected, MANY)
    assert count <= 4 and tokens + 1 == logits == len(nodes)
    result, count, tokens, logits = run(prunes=True)
    assert assert_shares(result, expected, MANY)
    assert count <= 6 and tokens + 1 == logits < 0.7 * len(nodes)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", long_unless(False, "gemma3")])
def test_planning_ahead_and_preemption_change_no_bit(tiny, monkeypatch, family):
    prompts = [[2 + at * 7 % 350 for at in range(length)] for length in (1, 15, 16, 40)]
    rows = [
        for_labels(request_of(prompts=[one]), MANY, prunes) for one in prompts for prunes in (False, True)
    ]
    model = model_at(tiny(family), max_batch_tokens=24)
    expected = answers(LocalEngine().run(model_at(tiny(family)), rows))
    plan, preempted, ahead = Scheduler.plan, set(), []

    def preempt_and_plan(scheduler):
        ahead.append(any(one.is_in_flight for one in scheduler.running))
        for one in list(scheduler.running):
            if one.branches and not one.is_in_flight and one not in preempted:
                preempted.add(one)
                scheduler._preempt(one)
        return plan(scheduler)

    monkeypatch.setattr(Scheduler, "plan", preempt_and_plan)
    monkeypatch.setitem(POLICIES, "cpu", replace(POLICIES["cpu"], works_ahead=True))
    assert answers(LocalEngine().run(model, rows)) == expected
    assert preempted and any(ahead)


def test_the_first_choice_takes_only_its_own_rows_of_the_head(tiny):
    folder = tiny("llama", vocab_size=48_000, hidden_size=96, num_hidden_layers=1)
    engine, model, labels = LocalEngine(), model_at(folder), ["zq a", "zq b", "zq 7"]
    [result] = engine.run(model, [for_labels(request_of(prompts=[[5, 6]]), labels)])
    spellings = transformers.AutoTokenizer.from_pretrained(folder)(labels, add_special_tokens=False)[
        "input_ids"
    ]
    assert_scores(result, brute_force(folder, [5, 6], spellings), labels)
    head = engine.stage_runner.stages.get(model.key).stage.selective_head
    before = head.selected_rows
    engine.run(model, [for_labels(request_of(prompts=[[5, 7]]), labels)])
    assert head.selected_rows == before + 1


def test_a_chats_labels_end_with_its_end_token_and_a_prompts_start_with_a_space(ranks):
    folder = checkpoint(SMOL).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    labels = ["card", "card_arrival", "card_not_working", "transfer"]
    messages = [{"role": "user", "content": "My card has not come. What is this about?"}]
    chat, plain = ranks(1).run(
        SMOL,
        [
            for_labels(request_of(messages=messages), labels),
            for_labels(request_of(prompts=["Topic:"]), labels),
        ],
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert_scores(
        chat, brute_force(folder, prompt, [tokenizer.encode(f"{one}<|im_end|>") for one in labels]), labels
    )
    spaced = [tokenizer.encode(f" {one}") for one in labels]
    assert_scores(plain, brute_force(folder, tokenizer.encode("Topic:"), spaced), labels)


def test_a_longer_label_can_beat_one_that_it_starts_with_and_a_prompts_last_space_is_the_labels(ranks):
    folder = checkpoint(SMOL).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text, labels = (
        "The Statue of Liberty stands in the city of",
        ["New", "New York", "New York City", "Paris"],
    )
    expected = brute_force(folder, tokenizer.encode(text), [tokenizer.encode(f" {one}") for one in labels])
    for result in ranks(1).run(
        SMOL, [for_labels(request_of(prompts=[one]), labels) for one in (text, f"{text} ")]
    ):
        assert_scores(result, expected, labels)
        assert result["choices"][0]["text"] == "New York"


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "falcon"])
def test_labels_are_scored_after_the_thinking_on_every_path(ranks, tiny, tmp_path, family):
    folder = make_chat_model(tmp_path, tiny(family), "qwen3.5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    [result] = ranks(1).run(
        folder, [for_labels(request_of(messages=[{"role": "user", "content": "Which?"}]), LABELS)]
    )
    text = "<|im_start|>user\nWhich?</s>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    spellings = tokenizer(LABELS, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ended = [[*one, tokenizer.eos_token_id] for one in spellings]
    assert_scores(result, brute_force(folder, tokenizer.encode(text, add_special_tokens=False), ended))


@pytest.mark.long
@torch.inference_mode()
def test_an_encoder_decoder_scores_labels_too(ranks):
    name, text, labels = (
        "google/flan-t5-small",
        "Is 'I love it' positive or negative?",
        ["positive", "very negative"],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name).folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint(name).folder)
    targets = [tokenizer(one, return_tensors="pt")["input_ids"] for one in labels]
    expected = [
        -float(model(**tokenizer(text, return_tensors="pt"), labels=one).loss) * one.numel()
        for one in targets
    ]
    result, alike = ranks(1).run(
        name, [for_labels(request_of(prompts=[text]), one) for one in (labels, ["猫", "犬"])]
    )
    assert_scores(result, expected, labels)
    assert "are the same tokens" in alike["error"]["message"]


def test_labels_must_fit_the_context_and_their_own_limit(ranks, tiny):
    rows = [([5] * 510, ["the river bank", "a"]), ([5], ["x" * 200, "a"])]
    results = ranks(2).run(
        tiny(), [for_labels(request_of(prompts=[prompt]), labels) for prompt, labels in rows]
    )
    assert results[0]["error"]["code"] == "context_length_exceeded"
    assert "may have 1 to 128" in results[1]["error"]["message"]
