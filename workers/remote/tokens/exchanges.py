"""Answer a row with token ids. The engine's own code makes its prompts, and reads its replies."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import transformers

from ....engine.decoding.labels.search import LabelSearch, LabelTree, Node
from ....engine.grammars.guides import Guides
from ....engine.options import EngineOptions
from ....engine.prompts.input_processor import InputProcessor
from ....engine.prompts.prompt import Prompt
from ....engine.requests import Choice, Input, Refusal, Request, Result, numbers_of
from ....engine.requests.tasks import Classify, Embed, Generate, Pool, ScoreLabels
from ....engine.sampling.sampler import NO_FINITE_LOGIT
from ....models.errors import ModelError
from .. import by_text
from ..calls import Call, Exchange, ignored, together
from .drawing import Drawing, NextTokens, TokenServer
from .samples import Sample, score


class ByTokens:
    """Own one model's tokenizer and its limits on one server. It raises ModelError for a model that it cannot serve."""

    def __init__(self, server: TokenServer, model: str, name: str, folder: Path, trusted: bool) -> None:
        """Read the files of a model that the server calls `model`, and jobs call `name`."""
        transformers.logging.set_verbosity_error()
        self.folder = folder
        self._server = server
        self._model = model
        self._inputs = inputs = InputProcessor(name, folder, EngineOptions(trust_remote_code=trusted))
        if inputs.config.is_encoder_decoder and not inputs.pooling:
            raise ModelError("it has an encoder")
        if (card := server.card_of(model)) and card.max_model_len:
            inputs.restrict(card.max_model_len, f"{server.name}'s context", server.context_flag)
        self._guides = cache(lambda: Guides(inputs.tokenizer, inputs.vocabulary))

    def encode(self, text: str) -> list[int]:
        return self._inputs.tokenizer.encode([text], add_special_tokens=False)[0]

    def takes(self, request: Request) -> bool:
        """Tell whether a request can go as token ids. The server has to read images, and may have its own template."""
        lacks_template = request.input.messages and not self._inputs.tokenizer.inner.chat_template
        return bool(self._inputs.pooling) or not (request.input.images or lacks_template)

    def trial(self, like: Request) -> Call:
        if not (pooling := self._inputs.pooling):
            return self._server.draw(self._model, Drawing(self.encode("Hi"), max_tokens=1))
        task = like.task if isinstance(like.task, Pool) else Embed() if pooling.embeds else Classify()
        return by_text.trial_call(self._server, self._model, replace(like, task=task))

    def exchange(self, request: Request) -> Exchange[Result]:
        [prompts] = self._inputs.prepare([request])
        if isinstance(prompts, Refusal):
            raise prompts
        match request.task:
            case Embed():
                return (yield from self._embed(request, prompts))
            case Pool():
                return (yield from by_text.pool(self._server, self._model, request))
            case ScoreLabels():
                each = yield from together(
                    self._score_labels(prompt, prompt.labels, request.task.prunes)
                    for prompt in prompts
                    if prompt.labels
                )
                return _result(
                    request, prompts, [choice for choice, _ in each], sum(cached for _, cached in each), 0
                )
            case _:
                return (yield from self._generate(request, request.task, prompts))

    def _embed(self, request: Request, prompts: list[Prompt]) -> Exchange[Result]:
        """Embed token ids, which have the model's saved prompts and length, and cut the vectors."""
        assert self._inputs.pooling
        whole = Request(Input([prompt.tokens for prompt in prompts]), task=Embed(), id=request.id)
        result = yield from by_text.pool(self._server, self._model, whole)
        vectors = list(map(numbers_of, result.get("embeddings", ())))
        return self._inputs.pooling.result(request, vectors, sum(len(prompt.tokens) for prompt in prompts))

    def _score_labels(self, prompt: Prompt, tree: LabelTree, prunes: bool) -> Exchange[tuple[Choice, int]]:
        """Search a tree of labels, with one prompt for each node. Also count the prompt's tokens that were cached."""
        search = LabelSearch(tree, prunes)
        cached = None
        while nodes := list(iter(search.take, None)):
            wanted = [NextTokens(node, [*prompt.tokens, *node], tree.branches[node]) for node in nodes]
            answers = yield self._server.look_up(self._model, wanted)
            cached = min(answers[0].counts.cached, len(prompt.tokens)) if cached is None else cached
            found: dict[Node, dict[int, float]] = defaultdict(dict)
            for node, logprobs in (pair for answer in answers for pair in answer.found):
                found[node] |= logprobs
            for node in nodes:
                if not found[node].keys() >= set(tree.branches[node]):
                    raise ignored("candidate_labels")
                search.record(node, [found[node][token] for token in tree.branches[node]])
        if not (scores := search.scores()):
            raise Refusal(NO_FINITE_LOGIT, code="server_error")
        label = max(scores, key=scores.__getitem__)
        return Choice(text=label, finish_reason="stop", token_ids=[], label_logprobs=scores), cached or 0

    def _generate(self, request: Request, task: Generate, prompts: list[Prompt]) -> Exchange[Result]:
        server, model, inputs, sampling = self._server, self._model, self._inputs, request.sampling
        server.check(sampling, task)
        scores = [[] for _ in prompts]
        # The prompt is scored first, since that uses no cache, but fills it.
        if (alternatives := task.prompt_alternatives) is not None:
            scored = yield from together(
                score(server, model, prompt.tokens, alternatives) for prompt in prompts
            )
            scores = [one.scores for one in scored]
        by_prompt = [
            [
                Sample(server, model, request, prompt, inputs, self._guides, f"{request.seed}/{at}/{sample}")
                for sample in range(sampling.samples)
            ]
            for at, prompt in enumerate(prompts)
        ]
        every = yield from together(sample.draw() for samples in by_prompt for sample in samples)
        choices, limited_by = [], None
        for prompt, samples, prompt_scores in zip(prompts, by_prompt, scores, strict=True):
            texts = [sample.text for sample in samples]
            if any(text.finish_reason == "length" for text in texts):
                limited_by = limited_by or prompt.limited_by
            if len(texts) > sampling.n:
                texts.sort(key=lambda text: -text.mean_logprob)
            choices += [text.choice(prompt_scores) for text in texts[: sampling.n]]
        cached = sum(samples[0].cached or 0 for samples in by_prompt)
        result = _result(request, prompts, choices, cached, sum(len(sample.text.tokens) for sample in every))
        return {**result, "limited_by": limited_by} if limited_by else result


def _result(
    request: Request, prompts: list[Prompt], choices: list[Choice], cached: int, generated: int
) -> Result:
    return Result(
        id=request.id,
        choices=choices,
        prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
        cached_tokens=cached,
        completion_tokens=generated,
    )
