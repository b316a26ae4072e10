"""Compare any engine with ours, on the cases of `doctor` and on those that only a reference can judge."""

import json
from dataclasses import replace

import pytest
import transformers
from safetensors.torch import load_file, save_file

from batchline.workers.checking.conformance import (
    LABELS,
    QUESTION,
    SCHEMA,
    TOOLS,
    Case,
    Cases,
    chat,
    completion,
    object_of,
    run_cases,
)

from .chats import make_chat_model

# As published checkpoints have them. No row may get one of these unless its job asks for them.
OWN_SETTINGS = {"do_sample": True, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5, "max_new_tokens": 7}


def make_model(folder, tiny, kind="qwen3", **generation_config):
    """A tiny chat model whose likelier tokens are all printable ASCII, which every server shows alike."""
    weights = tiny(hidden_size=64, attention_bias=False, num_hidden_layers=2, max_position_embeddings=2048)
    make_chat_model(folder, weights, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    template = tokenizer.chat_template.replace(" or ()", " or []")  # llama.cpp's Jinja has no empty tuple
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + template)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"].mul_(2)
    for token in range(len(head)):
        text = tokenizer.decode([token])
        if not (text and text.isascii() and text.isprintable()) or token in tokenizer.added_tokens_decoder:
            head[token] *= 0.05
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation_config))
    return folder


def further_cases(folder, opening):
    """Cases that need the model's tokenizer, or whose right answer only our own engine can give."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reply = opening[0]["choices"][0]["token_ids"]
    opener, closer = (tokenizer.encode(mark, add_special_tokens=False) for mark in ("<think>", "</think>"))
    end, thinks = str(tokenizer.eos_token_id), {"logit_bias": {str(opener[0]): 30}}
    plain = {"reasoning_effort": "none"}
    begun = {"prompt": "Well? <think>", "max_tokens": 70, "separate_reasoning": True}
    user = [{"role": "user", "content": QUESTION}]
    words = object_of(
        **{key: {"enum": ["the quick", "teacher", "the market", "river"]} for key in "ab"},
        c={"type": "string", "maxLength": 8},
        d={"type": ["boolean", "null"]},
    )
    call = {"id": "c1", "type": "function", "function": {"name": "rest", "arguments": '{"done": true}'}}
    called = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    called.append({"role": "tool", "tool_call_id": "c1", "content": "Rested."})
    penalties = {"presence_penalty": -1.5, "frequency_penalty": 0.5}
    rows = {
        "penalties": [
            completion(max_tokens=16, **penalties),
            completion(max_tokens=16, repetition_penalty=2),
        ],
        "penalties in several runs": [begun | penalties | {"thinking_token_budget": 8, "max_tokens": 30}],
        "the checkpoint's settings": [completion(max_tokens=None, temperature=0)] * has_own_settings(folder),
        "stop_token_ids": [chat(stop_token_ids=reply[2:3], **plain)],
        "an early end": [completion(logit_bias={end: 100}, min_tokens=least) for least in (0, 2)],
        "an ignored end": [completion(logit_bias={end: 100}, ignore_eos=True)],
        "a stop within min_tokens": [chat(stop=tokenizer.decode(reply[1]), min_tokens=4, **plain)],
        "long bad words": [
            chat(bad_words=[tokenizer.decode(reply[at : at + 2]) for at in range(len(reply) - 1)], **plain)
        ],
        "several prompts": [completion(prompt=["One,", "Two,"]), completion(prompt=[5, 6, 7])],
        "a scored prompt": [completion(echo=True, logprobs=2, max_tokens=most) for most in (0, 2)],
        "truncation_side": [completion(truncate_prompt_tokens=4, truncation_side="right")],
        "a developer's message": [
            chat(messages=[{"role": "developer", "content": "Be brief."}, *user], **plain)
        ],
        "a begun answer": [
            chat(messages=[*user, {"role": "assistant", "content": "One,"}], continue_final_message=True)
        ],
        "a tool's result": [chat(messages=[*user, *called], tools=TOOLS, **plain)],
        "literals": [completion(prompt=f"Row {at}:", guided_json=words, max_tokens=80) for at in range(3)],
        "logprobs in a schema": [completion(guided_json=SCHEMA, logprobs=2, max_tokens=60)],
        "rules in a schema": [
            completion(guided_json=SCHEMA, max_tokens=60, **rule)
            for rule in ({"min_tokens": 50}, {"allowed_token_ids": [*range(1, 370)]})
        ],
        "bad words in a pattern": [
            completion(guided_regex="[x-z]{9}", bad_words=["xx", "yy", "zz", "xy", "yz", "zx"], max_tokens=12)
        ],
        "a wide pattern": [completion(guided_regex="[a-z]{20}", max_tokens=21)],
        "a cut schema": [
            completion(guided_json=SCHEMA),
            completion(guided_json=SCHEMA, max_tokens=60, stop=","),
        ],
        "thinking": [chat(guided_json=SCHEMA, thinking_token_budget=3, max_tokens=70, **thinks)],
        "thinking that ends itself": [
            begun | {"guided_json": SCHEMA, "logit_bias": {str(closer[0]): 30}, "max_tokens": 70}
        ],
        "thinking budgets": [
            begun | {"thinking_token_budget": most, "max_tokens": 12, "logprobs": 1} for most in (0, 5)
        ],
        "thinking with tools": [
            chat(tools=TOOLS, tool_choice="required", thinking_token_budget=3, max_tokens=80, **thinks)
        ],
        "labels after a prompt": [completion(candidate_labels=LABELS)],
        "dialects": [
            {"custom_id": "a", "url": "/v1/chat/completions", "body": chat(temperature=0)},
            {
                "custom_id": "a",
                "url": "/v1/responses",
                "body": {"input": QUESTION, "max_output_tokens": 5, "temperature": 0},
            },
            {"custom_id": "a", "body": chat(temperature=0, random_seed=1)},
            {"custom_id": "a", "params": chat(temperature=0)},
            {"recordId": "a", "modelInput": chat(temperature=0, anthropic_version="bedrock-2023-05-31")},
            {
                "contents": [{"parts": [{"text": QUESTION}]}],
                "generationConfig": {"maxOutputTokens": 5, "temperature": 0},
            },
        ],
    }
    return [Case(name, "", own, generation_config="checkpoint" in name) for name, own in rows.items() if own]


def has_own_settings(folder):
    return "max_new_tokens" in json.loads((folder / "generation_config.json").read_text())


class Reference:
    """Owns our own engine's results for every case, each of which has passed its own check."""

    def __init__(self, ranks, folder, only=None):
        def run(requests):
            return ranks.run(folder, requests)

        self.folder = folder
        suite = Cases(can_stop_thinking=True)
        [opening] = run_cases([suite.opening], str(folder), run)
        self.cases = [suite.opening, *suite.after(opening), *further_cases(folder, opening)]
        self.cases = [case for case in self.cases if not only or only(case.name)]
        self.results = run_cases(self.cases, str(folder), run)
        found = {case.name: case.difference(own) for case, own in zip(self.cases, self.results, strict=True)}
        assert not any(found.values()), {name: text for name, text in found.items() if text}

    def differences(self, run, as_text=False):
        """By case, how an engine departs from ours: "differs", "refused", or the code of a row's failure."""

        def in_turn(requests):
            return run([replace(request, id=id) for id, request in enumerate(requests)])

        found = {}
        every = run_cases(self.cases, str(self.folder), in_turn)
        for case, ours, theirs in zip(self.cases, self.results, every, strict=True):
            if errors := [result["error"] for result in theirs if "error" in result]:
                code = errors[0]["code"]
                found[case.name] = "refused" if code in ("unsupported_parameter", "invalid_request") else code
                print(f"{case.name}: {errors[0]}")
                continue
            unlike = (
                []
                if case.is_random
                else mismatches(*([meaning(one, as_text) for one in each] for each in (ours, theirs)))
            )
            if unlike or case.difference(theirs):
                found[case.name] = "differs"
                print(f"{case.name}: {unlike[:4]}")
        return found


def meaning(result, as_text):
    """What a user sees of a result, but for timing and caches, and `as_text` for what only its tokens show."""
    choices = [choice | {"token_ids": []} for choice in result["choices"]]
    if as_text:
        unknowable = {"stop_string": None, "unfinished_call": None}
        scores = [[token | {"offset": 0} for token in choice.get("tokens", ())] for choice in choices]
        return [choice | unknowable | {"tokens": own} for choice, own in zip(choices, scores, strict=True)]
    return {"choices": choices, "usage": [result["prompt_tokens"], result["completion_tokens"]]}


def mismatches(ours, theirs):
    """Each place where two results differ, with both values. Numbers may be 0.001 apart."""
    wanted, given = dict(leaves(ours)), dict(leaves(theirs))
    pairs = [(place, wanted.get(place), given.get(place)) for place in wanted | given]
    return [(place, one, other) for place, one, other in pairs if other != pytest.approx(one, abs=0.001)]


def leaves(value, path=""):
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, f"{path}/{key}")
