"""Describe vLLM's server, which takes token ids at /v1/completions."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from ....engine.requests import Sampling, Score
from ....engine.requests.tasks import Generate
from ..calls import Call, Counts, unsupported
from ..responses import Usage, finite
from ..tokens.drawing import MOST_LISTED, Drawing, Drawn, LookedUp, NextTokens, Scored, TokenServer, reader

MOST_LOGPROBS = 20
MOST_TEMPERATURE = 2
MOST_STOP_TOKENS = 100  # of the 128 that its sampler has room for. It adds the checkpoint's own
MOST_CANDIDATES = 256  # in one call
MOST_PROMPTS = 64  # likewise. Their logprobs are listed for every candidate of the call


class _Logprobs(BaseModel):
    """Read the drawn tokens' logprobs. Each token is named as token_id:7."""

    token_logprobs: list[float]
    top_logprobs: list[dict[str, float] | None]

    def by_token(self) -> list[dict[int, float]]:
        return [
            {int(name.removeprefix("token_id:")): finite(value) for name, value in (top or {}).items()}
            for top in self.top_logprobs
        ]


class _Ranked(BaseModel):
    """Read one of a prompt's tokens, or an alternative to it."""

    logprob: float
    rank: int | None = None


class _Choice(BaseModel):
    """Read one sample."""

    index: int
    finish_reason: str
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _Ranked] | None] | None = None


class _Completion(BaseModel):
    """Read a whole answer."""

    choices: list[_Choice]
    usage: Usage

    @classmethod
    def of(cls, body: bytes) -> "_Completion":
        """Parse a body, or raise ValueError if it is no whole answer."""
        whole = cls.model_validate_json(body)
        if not whole.choices or any(choice.finish_reason in ("abort", "error") for choice in whole.choices):
            raise ValueError("it was cut short")
        whole.choices.sort(key=lambda choice: choice.index)
        return whole


class Vllm(TokenServer):
    """Write vLLM's calls, and read their answers."""

    name = "vLLM"
    context_flag = "--max-model-len"

    def check(self, sampling: Sampling, task: Generate) -> None:
        if sampling.temperature > MOST_TEMPERATURE:
            raise unsupported("temperature", f"vLLM takes no temperature over {MOST_TEMPERATURE}")
        if len(sampling.logit_bias) > MOST_LISTED:
            raise unsupported("logit_bias", f"vLLM takes no more than {MOST_LISTED:,} tokens in logit_bias")
        for name, count in (("logprobs", task.logprobs), ("prompt_logprobs", task.prompt_logprobs)):
            if (count or 0) > MOST_LOGPROBS:
                raise unsupported(name, f"vLLM lists no more than {MOST_LOGPROBS} {name} for a token")

    def structure(self, kind: str, shape: Any) -> dict[str, Any]:
        return {"structured_outputs": {kind: shape}}

    def draw(self, model: str, drawing: Drawing) -> Call:
        grammar, allowed = drawing.grammar, drawing.sampling.allowed_token_ids
        if allowed and len(allowed) > MOST_LISTED:
            grammar, allowed = _any_one_of(allowed), None
        body = self._body(model, drawing.prompt, drawing.sampling, drawing.max_tokens) | {
            "seed": drawing.seed,
            "stop": drawing.stop,
            "stop_token_ids": drawing.stop_tokens[:MOST_STOP_TOKENS],
            "ignore_eos": drawing.ignore_eos,
            "logit_bias": drawing.sampling.logit_bias or None,
            "allowed_token_ids": allowed,
            # Its logprobs come after a grammar's mask, and ours are the model's own.
            "logprobs": None if grammar else drawing.logprobs,
            "skip_special_tokens": False,  # so that a stop may spell one
            "return_token_ids": True,
        }
        if grammar:
            # Only llguidance reads this heading. So vLLM takes that back end, which is batchline's own too.
            body["structured_outputs"] = {"grammar": f"%llguidance {{}}\n{grammar}"}

        def read(answer: bytes) -> Drawn:
            whole = _Completion.of(answer)
            choice, scores = whole.choices[0], None
            if choice.logprobs:
                pairs = zip(choice.logprobs.token_logprobs, choice.logprobs.by_token(), strict=True)
                scores = [_score(finite(own), top, drawing.logprobs or 0) for own, top in pairs]
            return Drawn(choice.token_ids or [], scores, whole.usage.counts)

        return Call("/completions", body, reader(read), len(drawing.prompt), drawing.max_tokens)

    def score(self, model: str, tokens: list[int], alternatives: int) -> Call:
        def read(answer: bytes) -> Scored:
            whole = _Completion.of(answer)
            scores = []
            for token, place in zip(tokens[1:], (whole.choices[0].prompt_logprobs or ())[1:], strict=False):
                if place and token in place:
                    top = {other: finite(one.logprob) for other, one in place.items()}
                    scores.append(_score(top[token], top, alternatives, place[token].rank or 0))
            return Scored(scores, whole.usage.counts._replace(generated=0))

        # With `echo`, it asks for no room after the prompt.
        body = self._body(model, tokens, Sampling(), 0) | {"echo": True, "prompt_logprobs": alternatives}
        return Call("/completions", body, reader(read), len(tokens))

    def look_up(self, model: str, wanted: list[NextTokens]) -> list[Call]:
        return [self._look_up(model, batch) for batch in _batches(wanted)]

    def _look_up(self, model: str, batch: list[NextTokens]) -> Call:
        def read(answer: bytes) -> LookedUp:
            whole = _Completion.of(answer)
            listed = [choice.logprobs.by_token()[0] if choice.logprobs else {} for choice in whole.choices]
            found = [(one.key, logprobs) for one, logprobs in zip(batch, listed, strict=True)]
            return LookedUp(found, Counts(*whole.usage.counts[:2]))

        body = self._body(model, [one.prompt for one in batch], Sampling(), 1) | {
            "logprobs": 1,
            "logprob_token_ids": sorted({token for one in batch for token in one.candidates}),
        }
        return Call("/completions", body, reader(read), sum(len(one.prompt) for one in batch), len(batch))

    def _body(self, model: str, prompt: list[Any], sampling: Sampling, max_tokens: int) -> dict[str, Any]:
        own = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "return_tokens_as_token_ids": True}
        return own | self.sampling(sampling)


def _any_one_of(tokens: list[int]) -> str:
    """Write the grammar of a single token, which may be any of some that are given in order."""
    stretches = (list(pairs) for _, pairs in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0]))
    return f"start: <[{','.join(f'{one[0][1]}-{one[-1][1]}' for one in stretches)}]>"


def _score(logprob: float, top: dict[int, float], alternatives: int, rank: int = 0) -> Score:
    """Make a token's score. vLLM lists the token itself first, whether or not it is among the likeliest."""
    return logprob, sorted(top.items(), key=lambda pair: -pair[1])[:alternatives], rank


def _batches(wanted: list[NextTokens]) -> Iterator[list[NextTokens]]:
    """Group prompts into calls, each of which has one list of candidates for all of its prompts."""
    batch: list[NextTokens] = []
    candidates: set[int] = set()
    for one in wanted:
        for start in range(0, len(one.candidates), MOST_CANDIDATES):
            some = one.candidates[start : start + MOST_CANDIDATES]
            if len(batch) == MOST_PROMPTS or len(candidates.union(some)) > MOST_CANDIDATES:
                yield batch
                batch, candidates = [], set()
            batch.append(one._replace(candidates=some))
            candidates.update(some)
    yield batch
