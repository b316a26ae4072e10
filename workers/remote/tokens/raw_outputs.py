"""Make an embedding model's or a classifier's results from what its head gives on SGLang.

SGLang's own routes would give other numbers than ours: a ranking has no sigmoid, and every classifier has a softmax.
"""

import math

from ....engine.prompts.prompt import Prompt
from ....engine.requests import Refusal, Request, Result
from ....models.checkpoints.pooling_tasks import is_classifier
from ..calls import Call, Exchange, ignored, unsupported
from ..servers.sglang import RawOutputs, SGLang
from .exchanges import ByTokens

NEAREST = 1e-12  # to 0 or 1, that a sigmoid is taken to have come


class ByRawOutputs(ByTokens):
    """Own one model's tokenizer on SGLang, and apply the engine's own last steps to its vectors."""

    @property
    def _sglang(self) -> SGLang | None:
        """Return the server, unless the model is a language model there, as some rerankers are."""
        pooling = self._inputs.pooling
        has_head = pooling and (pooling.embeds or is_classifier(self._inputs.config))
        return self._server if has_head and isinstance(self._server, SGLang) else None

    def trial(self, like: Request) -> Call:
        return self._sglang.encode(self._model, [self.encode("Hi")]) if self._sglang else super().trial(like)

    def exchange(self, request: Request) -> Exchange[Result]:
        if not (server := self._sglang) or not (pooling := self._inputs.pooling):
            return (yield from super().exchange(request))
        [prompts] = self._inputs.prepare([request])
        if isinstance(prompts, Refusal):
            raise prompts
        answers: list[RawOutputs] = yield self._calls(server, request, prompts)
        tokens = sum(len(prompt.tokens) for prompt in prompts)
        if request.input.truncate_prompt_tokens and sum(answer.counts.prompt for answer in answers) > tokens:
            raise ignored("truncate_prompt_tokens")
        vectors = [vector for answer in answers for vector in answer.vectors]
        return pooling.result(request, vectors if pooling.embeds else self._logits(vectors), tokens)

    def _calls(self, server: SGLang, request: Request, prompts: list[Prompt]) -> list[Call]:
        queries, texts = request.input.queries, request.input.prompts
        if not any(prompt.token_types for prompt in prompts):
            return [server.encode(self._model, [prompt.tokens for prompt in prompts])]
        if len(queries) == 1:
            return [server.rank(queries[0], texts)]
        return [server.rank(query, [text]) for query, text in zip(queries, texts, strict=True)]

    def _logits(self, outputs: list[list[float]]) -> list[list[float]]:
        """Undo the activation that SGLang applies, which is only one that the config names."""
        stated = getattr(self._inputs.config, "sbert_ce_default_activation_function", None) or "Identity"
        if stated.endswith("Identity"):
            return outputs
        if not stated.endswith("Sigmoid"):
            raise unsupported("model", f"SGLang puts this model's scores through {stated[:60]}")
        return [[math.log(max(one, NEAREST) / max(1 - one, NEAREST)) for one in own] for own in outputs]
