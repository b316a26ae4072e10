"""Running a sentence-transformers checkpoint."""

from ...models.families.sentence_transformers import Embedder
from ..options import EngineOptions
from ..sampler import SamplingSettings
from ..scheduler import Sequence
from .padding import BatchQueue, WholeModelRunner, pad
from .runner import Advance


class EmbeddingRunner(WholeModelRunner):
    """Owns the sequences that wait to be embedded. Each step finishes one padded batch of them."""

    def __init__(self, embedder: Embedder, options: EngineOptions) -> None:
        super().__init__(embedder.model)
        self._embedder = embedder
        self._waiting = BatchQueue(options)

    def add(self, sequences: dict[Sequence, SamplingSettings]) -> None:
        self._waiting.add(sequences)

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True

    def step(self) -> list[Advance]:
        batch = self._waiting.take()
        if not batch:
            return []
        filler = getattr(self._model.config, "pad_token_id", 0) or 0
        vectors = self._embedder(pad(batch, self._model.device, left=False, filler=filler))
        return [
            Advance(sequence, embedding=vector)
            for sequence, vector in zip(batch, vectors.tolist(), strict=True)
        ]
