"""The tokens of a label, as the model would write it after its prompt."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...models.tokenizer import Tokenizer
from ..requests import Refusal, Request
from .tree import MAX_LABEL_TOKENS, LabelTree, Node

PARAM = "candidate_labels"
_PROBE = "probe0probe"
_WANTS_SPACE = re.compile(r"[A-Za-z0-9:;,.?!)]\Z")  # the end of a prompt, after which a word starts with one


class LabelSpeller:
    """Makes one model's trees. Most rows of a job have the same labels, and so share one."""

    def __init__(self, name: str, tokenizer: Tokenizer, has_encoder: bool) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._has_encoder = has_encoder
        self._reply_frame = lru_cache(maxsize=16)(self._find_reply_frame)
        self._tree = lru_cache(maxsize=64)(self._make_tree)

    def tree(self, request: Request, text: str | None) -> LabelTree:
        """`text` is the prompt's, unless that came as tokens. Raises a Refusal."""
        lead, end = "", None
        if self._has_encoder:
            end = self._tokenizer.inner.eos_token_id
        elif request.messages is not None:
            lead, end = self._reply_frame(json.dumps(request.template_options))
        elif text and _WANTS_SPACE.search(text[-1]):
            lead = " "
        return self._tree(tuple(request.labels), lead, end)

    def _find_reply_frame(self, options_as_json: str) -> tuple[str, int | None]:
        """What the chat template puts between the prompt and an answer, and the token with which it ends one."""
        tokenizer = self._tokenizer
        options: dict[str, Any] = json.loads(options_as_json)
        asked = [{"role": "user", "content": "."}]
        prompt = whole = ""
        with suppress(ValueError):
            prompt = tokenizer.chat(asked, options)
            closed = options | {"add_generation_prompt": False, "continue_final_message": False}
            whole = tokenizer.chat([*asked, {"role": "assistant", "content": _PROBE}], closed)
        before, _, after = whole.partition(_PROBE)
        is_new_turn = before.startswith(prompt) and not options.get("continue_final_message")
        [closing] = tokenizer.encode([after], add_special_tokens=False)
        ends = tokenizer.end_tokens | tokenizer.special
        end = next((token for token in closing if token in ends), tokenizer.inner.eos_token_id)
        return before[len(prompt) :] if is_new_turn else "", end

    def _make_tree(self, labels: tuple[str, ...], lead: str, end: int | None) -> LabelTree:
        label_of: dict[Node, str] = {}
        for label in labels:
            tokens = (*self._tokens(lead, label), *(() if end is None else [end]))
            if not 0 < len(tokens) <= MAX_LABEL_TOKENS:
                problem = f"the label {label[:60]!r} has {len(tokens):,} tokens, and may have 1 to {MAX_LABEL_TOKENS}"
                raise Refusal(f"{problem}. Give it a short name, and explain that in the prompt.", PARAM)
            if (other := label_of.setdefault(tokens, label)) != label:
                problem = f"the labels {other[:60]!r} and {label[:60]!r} are the same tokens to {self._name}"
                raise Refusal(f"{problem}. Rename one.", PARAM)
        return LabelTree({label: tokens for tokens, label in label_of.items()})

    def _tokens(self, lead: str, label: str) -> list[int]:
        """Some tokenizers start every text with a space, so one that goes on from a prompt is read after a mark."""
        try:
            text = (lead if lead.strip() or not label[0].isspace() else "") + self._tokenizer.controls.shield(
                label
            )
        except ValueError as error:
            raise Refusal(f"{error}.", PARAM) from None
        mark, marked, alone = self._tokenizer.encode(["\n", f"\n{text}", text], add_special_tokens=False)
        return marked[len(mark) :] if marked[: len(mark)] == mark and not self._has_encoder else alone
