"""Score each token of a prompt, for `echo` and `prompt_logprobs`."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ...models.step import PAGE
from ..requests import Choice, Refusal, Score
from ..sampling.sampler import NO_FINITE_LOGIT, score
from ..scheduling.cache.pages import Page
from .generate import Decoding, Reader, WantedLogprobs

SCORED_AT_ONCE = 128  # tokens, on the general path


class ScorePrompt(Decoding):
    """Score a sequence's prompt, and then generate as usual. The scores lie on the pages, and are shared with them."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        super().__init__()
        self.wants_logits = True
        self.scoring = self._alternatives = alternatives
        self._prompt = prompt

    def want_logits(
        self, wanted: WantedLogprobs, tokens: list[int], positions: range, first: int, pages: list[Page]
    ) -> Reader:
        targets = self._prompt[positions.start + 1 : positions.stop + 1]
        wanted.score(first, targets, self._alternatives)
        is_last = positions.stop == len(self._prompt)
        if is_last:
            self.wants_logits = False
            self.scoring = None

        def read(scores: Iterator[Score], _: Iterator[list[float]]) -> None:
            # Even if the sequence has been aborted, since others may already share its pages.
            for position in positions[: len(targets)]:
                pages[position // PAGE].scores.append(next(scores))
            if is_last:
                self.prompt_scores = [one for page in pages for one in page.scores]

        return read

    @torch.inference_mode()
    def run_whole_model(self, model: Any) -> None:
        self.wants_logits = False
        tokens = torch.tensor([self._prompt], device=model.device)
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        for block in output.logits[0, :-1].split(SCORED_AT_ONCE) if len(self._prompt) > 1 else ():
            targets = self._prompt[len(self.prompt_scores) + 1 :][: len(block)]
            self.prompt_scores += score(block.float(), targets, [self._alternatives] * len(block))()

    def fill_in(self, choice: Choice) -> None:
        if any(math.isnan(logprob) for logprob, _, _ in self.prompt_scores):
            raise Refusal(NO_FINITE_LOGIT, code="server_error")
