"""Check the rows of an embedding model or a classifier, and make their results from its vectors."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...models.checkpoints.pooling_settings import SavedSettings, stated_activation
from ...models.checkpoints.pooling_tasks import Task as ModelTask
from ...models.checkpoints.pooling_tasks import is_classifier, scoring_tokens
from ...models.errors import ModelError
from ...models.families.sentence_transformers import VectorShape
from ...models.text.tokenizer import Tokenizer
from ..requests import Classification, Input, Refusal, Request, Result, packed
from ..requests.tasks import Classify, Embed, Pool, ScorePairs, Task
from .row_limits import check_pairs
from .truncation import Frame, Truncation

_ACTIVATIONS = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)),
    "Tanh": np.tanh,
}
# Each takes queries and documents, [pairs, width] or [1, width], and gives [pairs].
_SIMILARITIES = {
    "cosine": lambda one, other: (_normalised(one) * _normalised(other)).sum(1),
    "dot": lambda one, other: (one * other).sum(1),
    "euclidean": lambda one, other: -np.linalg.norm(one - other, axis=1),
    "manhattan": lambda one, other: -np.abs(one - other).sum(1),
}
_Text = TypeVar("_Text", str, list[int])


class Pooling:
    """Own what one embedding model or classifier does with texts, which needs no weights."""

    def __init__(self, name: str, task: ModelTask, folder: Path, config: Any, tokenizer: Tokenizer) -> None:
        self._name = name
        self._task = task
        self._config = config
        self._tokenizer = tokenizer
        self._saved = saved = SavedSettings(folder)
        self._embedding = VectorShape(folder, config) if task == "makes embeddings" else None
        self._labels = {} if self._embedding else _labels_of(folder, config)
        self._activation = "Identity" if self._embedding else _activation_of(saved, config, len(self._labels))
        if self._embedding and self._saved.similarity not in _SIMILARITIES:
            raise ModelError(f"its similarity is {str(saved.similarity)[:60]!r}, which is not supported")
        self.longest: int = self._saved.longest or tokenizer.inner.model_max_length

    @property
    def embeds(self) -> bool:
        return bool(self._embedding)

    def check(self, input: Input, task: Task) -> None:
        """Raise a Refusal if this model cannot do a task, whatever its texts are."""
        name = self._name
        if not isinstance(task, (ScorePairs, Embed if self._embedding else Classify)):
            url = "/v1/embeddings" if self._embedding else "/v1/classify"
            raise Refusal(f"{name} only {self._task}. Use {url}, or a --template.", "model")
        if input.queries:
            check_pairs(input)
            if any(self._saved.search_prompts) and not self._saved.pools_prompt:
                problem = f"{name} leaves its prompts for queries and documents out of its pooling"
                raise Refusal(f"{problem}, which is not supported. Use another model for scores.", "model")
        if self._embedding:
            self._check_dimensions(task.dimensions, self._embedding.width)
            return
        if task.dimensions:
            message = "dimensions is only for embeddings. Remove it."
            raise Refusal(message, "dimensions", "unsupported_parameter")
        if input.queries and (labels := len(self._labels)) != 1:
            raise Refusal(f"{name} has {labels} labels, and a score needs a model with one.", "model")
        if self._config.is_encoder_decoder and not isinstance(input.prompts[0], str):
            raise Refusal(f"{name} takes only texts, and no token ids.", "input")

    def _check_dimensions(self, dimensions: int | None, width: int) -> None:
        trained = getattr(self._config, "matryoshka_dimensions", None)
        allowed = trained or [dimensions]
        if dimensions and dimensions != width and (dimensions > width or dimensions not in allowed):
            sizes = f"one of {', '.join(map(str, trained))}" if trained else f"{width} at most"
            message = f"dimensions should be {sizes} for {self._name}."
            raise Refusal(message, "dimensions", "unsupported_parameter")

    def texts(self, input: Input, given: list[str]) -> list[str]:
        """Return what is to be tokenised, from the row's queries and then its prompts. Raises ValueError."""
        saved = self._saved
        count = len(input.queries)
        first, later = saved.search_prompts if count else (saved.prompt, saved.prompt)
        if self._reads_pairs(input):
            first, later = saved.prompt, ""
        prompts = [first] * count + [later] * (len(given) - count)
        if saved.chat_options is None:
            texts = [prompt + text for prompt, text in zip(prompts, given, strict=True)]
            return [text.lower() for text in texts] if saved.lower else texts
        if input.text_spans is None:  # or only those spans have been shielded
            given = self._tokenizer.controls.shield_all(given)
        grouped = zip(self._grouped(input, prompts), self._grouped(input, given), strict=True)
        return [self._chat(own[0], parts) for own, parts in grouped]

    def inputs(
        self, input: Input, encoded: list[list[int]], truncation: Truncation | None
    ) -> Iterator[tuple[list[int], list[int] | None]]:
        """Yield the tokens of each of a row's sequences, and their types unless all are 0. `encoded` is of `texts`."""
        if self._saved.chat_options is None:
            frame = self._pair if self._reads_pairs(input) else self._single
            framed = [(frame, parts) for parts in self._grouped(input, encoded)]
        else:  # what the template writes after the last text must survive a cut
            probes = ["textprobe"] * (1 + self._reads_pairs(input))
            ending = self._chat(self._saved.prompt, probes).rpartition("textprobe")[2]
            count = len(self._tokenizer.encode_within(ending))
            cuts = [(tokens[: len(tokens) - count], tokens[len(tokens) - count :]) for tokens in encoded]
            framed = [(Frame([[], end], [[], [0] * count], [0]), [text]) for text, end in cuts]
        for frame, parts in framed:
            tokens, types = frame.fill(truncation.fit(parts, frame) if truncation else parts)
            yield tokens, types if any(types) else None

    def _reads_pairs(self, input: Input) -> bool:
        """Tell whether a query and a document make one sequence. An embedding model reads each by itself."""
        return bool(input.queries) and not self._embedding

    def _grouped(self, input: Input, texts: list[_Text]) -> list[list[_Text]]:
        """Group a row's texts by the sequence that they go into."""
        if not self._reads_pairs(input):
            return [[text] for text in texts]
        count = len(input.queries)
        return [[texts[at % count], text] for at, text in enumerate(texts[count:])]

    def _chat(self, prompt: str, texts: list[str]) -> str:
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        system = [{"role": "system", "content": prompt}] if prompt else []
        return self._tokenizer.chat(system + messages, self._saved.chat_options or {})

    @cached_property
    def _single(self) -> Frame:
        return Frame.of(self._tokenizer.inner, 1)

    @cached_property
    def _pair(self) -> Frame:
        return Frame.of(self._tokenizer.inner, 2)

    def result(self, request: Request, pooled: list[list[float]], prompt_tokens: int) -> Result:
        """Make a row's result from the model's vector for each of `inputs`."""
        task = request.task
        assert isinstance(task, Pool)
        result = Result(id=request.id, prompt_tokens=prompt_tokens)
        if request.input.truncate_prompt_tokens and len(pooled) == 1 and prompt_tokens >= self.longest:
            result["was_cut"] = True
        if isinstance(task, Embed) and not (task.dimensions or self._saved.width):
            return {**result, "embeddings": list(map(packed, pooled))}
        vectors = np.array(pooled)
        if self._embedding:
            # sentence-transformers does not normalise again what it cuts to a saved width.
            vectors = vectors[:, : task.dimensions or self._saved.width]
            if self._embedding.normalised and task.dimensions not in (None, self._embedding.width):
                vectors = _normalised(vectors)
            if count := len(request.input.queries):
                scores = _SIMILARITIES[self._saved.similarity](vectors[:count], vectors[count:])
                return {**result, "scores": scores.tolist()}
            return {**result, "embeddings": list(map(packed, vectors.tolist()))}
        if task.use_activation:
            vectors = _ACTIVATIONS[self._activation](vectors)
        if isinstance(task, ScorePairs):
            return {**result, "scores": vectors[:, 0].tolist()}
        best = (str(self._labels[index]) for index in vectors.argmax(1).tolist())
        classes = [Classification(label=next(best), probs=probs) for probs in vectors.tolist()]
        return {**result, "classes": classes}


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _labels_of(folder: Path, config: Any) -> dict[int, str]:
    """Name a classifier's classes, or number them where its head is a module of sentence-transformers'."""
    if is_classifier(config):
        return config.id2label
    count = 1 if scoring_tokens(folder) else VectorShape(folder, config).width
    return {index: f"LABEL_{index}" for index in range(count)}


def _activation_of(saved: SavedSettings, config: Any, labels: int) -> str:
    """Name what turns a classifier's logits into its answer."""
    name = stated_activation(saved, vars(config))
    # sentence-transformers saves Identity for every model of several labels, whose classes still need probabilities.
    if name and (labels == 1 or name != "Identity"):
        if name not in _ACTIVATIONS:
            raise ModelError(f"its scores go through {name[:60]!r}, which is not supported")
        return name
    problem = getattr(config, "problem_type", None)
    if problem == "regression":
        return "Identity"
    return "Sigmoid" if labels == 1 or problem == "multi_label_classification" else "Softmax"
