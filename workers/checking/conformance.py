"""List rows that should mean the same on every engine. Each case can be judged without knowing the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...engine.requests import Request, Result
from ...engine.requests.tasks import ScoreLabels
from ...jobs.protocol.options import JobOptions
from ...jobs.protocol.rows import parse_row

Row = dict[str, Any]

# Its answer is long, and too sure for rounding to change it.
QUESTION = "Count from one to twenty in words."
PROMPT = "One, two, three, four, five,"
REPLY_TOKENS = 10
STRUCTURE_TOKENS = 80
PLAIN_TOKEN = 70  # in the usual vocabularies, a letter or a sign
CONTROL_TOKENS = ("<|im_end|>", "<|im_start|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "</s>")
REPEATS = 8  # of a control token in its message
LABELS = ["yes", "no", "not yet"]


def object_of(**properties: Any) -> Row:
    """Write the schema of an object that has just these properties."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMA = object_of(done={"type": "boolean"}, mood={"enum": ["positive", "negative"]})
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name.title()}.", "parameters": SCHEMA}}
    for name in ("count", "rest")
]


@dataclass(frozen=True)
class Case:
    """Hold some rows, and what their results must show. It says what follows for the user where they do not."""

    name: str
    consequence: str
    rows: list[Row]
    holds: Callable[..., object] = lambda *results: True  # given each row's result, if none is an error
    is_random: bool = False  # so two engines' texts differ
    generation_config: bool = False

    def requests(self, model: str) -> list[Request]:
        options = JobOptions(model=model, generation_config=self.generation_config)
        requests = [parse_row(row, options).request for row in self.rows]
        for request in requests:
            if isinstance(request.task, ScoreLabels):  # as in any job that does not calibrate them
                request.task = replace(request.task, prunes=True)
        return requests

    def difference(self, results: list[Result]) -> str | None:
        """Say what the results show that this engine does differently, if anything."""
        if error := next((result["error"] for result in results if "error" in result), None):
            return f"such rows fail: {error['message']}"
        return None if self.holds(*results) else f"{self.consequence}."


def chat(content: str = QUESTION, **parameters: Any) -> Row:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": REPLY_TOKENS} | parameters


def completion(**parameters: Any) -> Row:
    return {"prompt": PROMPT, "max_tokens": 3} | parameters


def first_choice(result: Result) -> Any:
    return result.get("choices", [])[0]


def texts_of(result: Result) -> list[str]:
    return [choice["text"] for choice in result.get("choices", [])]


class Cases:
    """Own the settings that all the chats share. The cases are built on the answers to `opening`."""

    def __init__(self, can_stop_thinking: bool) -> None:
        self._shared: Row = {"reasoning_effort": "none"} if can_stop_thinking else {}
        self.opening = Case("chats", "", [self._chat(), self._chat(max_tokens=1)])

    def _chat(self, content: str = QUESTION, **parameters: Any) -> Row:
        return chat(content, **self._shared | parameters)

    def after(self, opening: list[Result]) -> list[Case]:
        reply, first_token = (first_choice(result)["text"] for result in opening)
        return [
            *self._sampling(reply, first_token),
            *self._endings(reply),
            *self._prompts(),
            *self._structure(),
        ]

    def _sampling(self, reply: str, first_token: str) -> list[Case]:
        def case(name: str, value: Any, changes_reply: bool, **others: Any) -> Case:
            rows = [self._chat(**{name: value}, **others)]
            ignored = "it is ignored, and such rows get other text than they should"
            return Case(name, ignored, rows, lambda one: (texts_of(one) != [reply]) == changes_reply)

        sampled = self._chat("Invent a name for a planet.", temperature=1.5, top_p=0.5, seed=1)
        return [
            Case(
                "greedy rows",
                "the same row gets different answers at a temperature of 0",
                [self._chat(n=2)],
                lambda one: texts_of(one) == [reply] * 2,
            ),
            Case(
                "seed",
                "a row with a seed may get another answer when it runs again",
                [sampled] * 2,
                lambda one, other: texts_of(one) == texts_of(other),
                is_random=True,
            ),
            Case(
                "n",
                "a row's samples are all alike, so the server may ignore any temperature",
                [sampled | {"n": 3}],
                lambda one: len(texts_of(one)) == 3 and len(set(texts_of(one))) > 1,
                is_random=True,
            ),
            Case(
                "best_of",
                "a row gets more choices than n",
                [sampled | {"best_of": 2}],
                lambda one: len(texts_of(one)) == 1,
                is_random=True,
            ),
            # Each of these three leaves only the likeliest token.
            case("top_k", 1, False, temperature=2),
            case("top_p", 1e-6, False, temperature=2),
            case("min_p", 1, False, temperature=2),
            case("repetition_penalty", 0.05, True),
            case("logit_bias", {str(PLAIN_TOKEN): 100}, True),
            case("allowed_token_ids", [PLAIN_TOKEN], True),
            case("bad_words", [first_token or "One"], True),
            Case("--generation-config", "", [self._chat(temperature=0)], generation_config=True),
        ]

    def _endings(self, reply: str) -> list[Case]:
        stop = reply[len(reply) // 2 :][:2]
        before = [reply[: reply.find(stop)]]
        messages = chat()["messages"]
        anthropic = {
            "max_tokens": REPLY_TOKENS,
            "temperature": 0,
            "messages": messages,
            "stop_sequences": [stop],
        }
        anthropic |= {"thinking": {"type": "disabled"}} if self._shared else {}

        def lasts(name: str, value: Any) -> Case:
            row = self._chat("Answer with one word: yes.", **{name: value})
            short = "it is ignored, and such rows may end too soon"
            return Case(name, short, [row], lambda one: one.get("completion_tokens") == REPLY_TOKENS)

        return [
            Case(
                "max_tokens",
                "a row that is cut short is not reported as such, or its tokens are miscounted",
                [self._chat(max_tokens=2), self._chat(max_tokens=0)],
                lambda two, none: (
                    (two["completion_tokens"], first_choice(two)["finish_reason"]) == (2, "length")
                    and texts_of(none) == [""]
                ),
            ),
            Case(
                "stop",
                "a row's text does not end just before its stop",
                [self._chat(stop=stop), self._chat(stop=[*(f"never {at}" for at in range(5)), stop])],
                lambda one, many: texts_of(one) == texts_of(many) == before,
            ),
            Case(
                "stop_sequences",
                "the server does not say which stop it met, so Anthropic's rows may say end_turn for stop_sequence",
                [{"custom_id": "a", "params": anthropic}],
                lambda one: first_choice(one).get("stop_string") == stop,
            ),
            lasts("min_tokens", REPLY_TOKENS),
            lasts("ignore_eos", True),
        ]

    def _prompts(self) -> list[Case]:
        cells = ["a", *("a" + token * REPEATS for token in CONTROL_TOKENS)]
        return [
            Case("prompts", "", [completion()]),
            Case("echo", "", [completion(echo=True), completion(echo=True, max_tokens=0)]),
            Case(
                "logprobs",
                "a token has fewer alternatives than the row asks for",
                [self._chat(max_tokens=2, logprobs=True, top_logprobs=3), completion(logprobs=3)],
                lambda *both: all(
                    len(token["top"]) == 3 for one in both for token in first_choice(one)["tokens"]
                ),
            ),
            Case("prompt_logprobs", "", [completion(prompt_logprobs=1)]),
            Case(
                "truncate_prompt_tokens",
                "a prompt is not cut to the length that its row asks for",
                [completion(truncate_prompt_tokens=4)],
                lambda one: one["prompt_tokens"] == 4,
            ),
            Case(
                "control tokens",
                "one that a message or a cell spells is obeyed, so a row's data can end its turn",
                [self._chat(cell, max_tokens=1) for cell in cells],
                lambda bare, *others: all(
                    one["prompt_tokens"] >= bare["prompt_tokens"] + 2 * REPEATS for one in others
                ),
            ),
        ]

    def _structure(self) -> list[Case]:
        def whole(name: str, row: Row, reason: str = "stop") -> Case:
            """Make a case of an answer that must end. Any that does is checked against its row."""
            cut = "the answer is not held to its shape, and may run on until max_tokens"
            rows = [row | {"max_tokens": STRUCTURE_TOKENS}]
            return Case(name, cut, rows, lambda one: first_choice(one)["finish_reason"] == reason)

        unique = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1, "uniqueItems": True}
        one_call: Row = {"tools": TOOLS, "parallel_tool_calls": False}
        named = {"type": "function", "function": {"name": "rest"}}
        return [
            whole("schemas", self._chat(guided_json=SCHEMA)),
            whole("uniqueItems", self._chat(guided_json=object_of(a=unique))),
            whole(
                "lookarounds",
                self._chat(guided_json=object_of(a={"type": "string", "pattern": "^(?!z)[a-c]$"})),
            ),
            whole("guided_choice", self._chat(guided_choice=LABELS)),
            whole("guided_regex", self._chat(guided_regex="[A-C][0-9]{2}")),
            whole("thinking with a schema", chat(guided_json=SCHEMA, thinking_token_budget=4)),
            Case("tools", "", [self._chat(tools=TOOLS)]),
            whole("required tools", self._chat(tool_choice="required", **one_call), "tool_calls"),
            whole("a named tool", self._chat(tool_choice=named, **one_call), "tool_calls"),
            Case(
                "labels",
                "a label is written and not scored, so it has no confidence for --calibrate or --cascade to use",
                [chat(candidate_labels=LABELS)],
                lambda one: "label_logprobs" in first_choice(one),
            ),
        ]


def run_cases(
    cases: list[Case], model: str, run: Callable[[list[Request]], list[Result]]
) -> list[list[Result]]:
    """Run all the rows of some cases at once, and return each case's results."""
    requests = [case.requests(model) for case in cases]
    results = iter(run([request for own in requests for request in own]))
    return [[next(results) for _ in own] for own in requests]
