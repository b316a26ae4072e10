"""Score the nodes that a search of a row's labels asks for, as paths behind one prompt."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ...requests import Choice, Refusal, Score
from ...sampling.sampler import NO_FINITE_LOGIT, look_up
from ...scheduling.cache.pages import Page
from ..generate import Decoding, Path, Reader, WantedLogprobs
from .search import LabelSearch, LabelTree, Node

WHOLE_MODEL_TOKENS = 2048  # in one batch of paths, on the general path


class LabelWalk(Decoding):
    """Own one row's search, and turn its nodes into paths that go on from where a branch already is."""

    def __init__(self, prompt: list[int], tree: LabelTree, prunes: bool) -> None:
        super().__init__()
        self.wants_logits = self.rewinds = True
        self.depth = tree.depth
        self.extra_tokens = len(tree.branches)
        self._prompt = prompt
        self._tree = tree
        self._search = LabelSearch(tree, prunes)
        self._unasked: set[Node] = set()  # on paths that have been handed out, and in no step yet
        self.first_path = self.any_path()

    @property
    def has_ended(self) -> bool:
        return self._search.has_ended

    @property
    def has_paths(self) -> bool:
        return self._search.has_due

    def path_near(self, path: Path) -> Path | None:
        for length in range(len(path), len(self._tree.root) - 1, -1):
            if node := self._search.take_child(path[:length]):
                return self._path_from(node)
        return None

    def any_path(self) -> Path:
        node = self._search.take()
        assert node is not None
        return self._path_from(node)

    def _path_from(self, node: Node) -> Path:
        """Go on down from a node for as long as the search wants the next one whatever the logprobs are."""
        self._unasked.add(node)
        while child := self._search.take_child(node):
            self._unasked.add(node := child)
        return node

    def want_logits(
        self, wanted: WantedLogprobs, tokens: list[int], positions: range, first: int, pages: list[Page]
    ) -> Reader:
        start = len(self._prompt)
        nodes = []
        for position in positions[max(start - 1 - positions.start, 0) :]:
            if (node := tuple(tokens[start : position + 1])) in self._unasked:
                self._unasked.remove(node)
                nodes.append(node)
                index = first + position - positions.start
                wanted.look_up(index, self._tree.branches[node], is_relative=node == self._tree.root)

        def read(_: Iterator[Score], logprobs: Iterator[list[float]]) -> None:
            for node in nodes:
                self._search.record(node, next(logprobs))

        return read

    @torch.inference_mode()
    def run_whole_model(self, model: Any) -> None:
        """Score nodes until the search ends. Each path costs its prompt again, so it goes on to the end of a label."""
        lead = self._prompt
        encoded = None
        if model.config.is_encoder_decoder:
            encoded = model.get_encoder()(torch.tensor([lead], device=model.device)).last_hidden_state
            lead = [model.generation_config.decoder_start_token_id]
        size = max(WHOLE_MODEL_TOKENS // (len(lead) + self.depth), 1)
        known: dict[Node, list[float]] = {}
        nodes = sorted(self._unasked)
        while nodes:
            paths = list(dict.fromkeys(self._to_leaf(node) for node in nodes if node not in known))
            for start in range(0, len(paths), size):
                known |= self._score_paths(model, lead, encoded, paths[start : start + size])
            for node in nodes:
                self._search.record(node, known[node])
            nodes = list(iter(self._search.take, None))

    def _to_leaf(self, node: Node) -> Path:
        while children := self._tree.children[node]:
            node = children[0]
        return node

    def _score_paths(
        self, model: Any, lead: list[int], encoded: torch.Tensor | None, paths: list[Path]
    ) -> dict[Node, list[float]]:
        """Score the nodes of one batch of paths. Padding follows each path, and so changes nothing in it."""
        longest, root = max(map(len, paths)), len(self._tree.root)
        rows = [[*lead, *path, *[0] * (longest - len(path))] for path in paths]
        padded = torch.tensor(rows, device=model.device)
        given: dict[str, Any] = {"input_ids": padded}
        if encoded is not None:
            given = {"decoder_input_ids": padded, "encoder_outputs": (encoded.expand(len(rows), -1, -1),)}
        kept = longest - root + 1
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            given["logits_to_keep"] = kept
        found: dict[Node, list[float]] = {}
        for path, logits in zip(
            paths, model(**given, use_cache=False).logits[:, -kept:].float(), strict=True
        ):
            nodes = [path[:length] for length in range(root, len(path) + 1)]
            logprobs = look_up(logits[: len(nodes)], [self._tree.branches[node] for node in nodes])
            found.update(zip(nodes, logprobs(), strict=True))
        return found

    def fill_in(self, choice: Choice) -> None:
        if not (scores := self._search.scores()):
            raise Refusal(NO_FINITE_LOGIT, code="server_error")
        choice["text"] = max(scores, key=scores.__getitem__)
        choice["finish_reason"] = "stop"
        choice["label_logprobs"] = scores
