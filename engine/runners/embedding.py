"""Running a sentence-transformers checkpoint."""

from ...models.families.sentence_transformers import Embedder
from ..options import EngineOptions
from ..scheduler import Sequence
from .padding import Waiting, WholeModel, pad
from .runner import Advance, Settings


class EmbeddingRunner(WholeModel):
    def __init__(self, embedder: Embedder, options: EngineOptions) -> None:
        super().__init__(embedder.model)
        self._embedder, self._waiting = embedder, Waiting(options)

    def add(self, sequences: list[tuple[Sequence, Settings]]) -> None:
        self._waiting.add(sequence for sequence, _ in sequences)

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True

    def step(self) -> list[Advance]:
        if not (batch := self._waiting.take()):
            return []
        model = self._embedder.model
        vectors = self._embedder(
            **pad(batch, model.device, left=False, filler=getattr(model.config, "pad_token_id", 0) or 0)
        )
        return [
            Advance(sequence, embedding=vector)
            for sequence, vector in zip(batch, vectors.tolist(), strict=True)
        ]
