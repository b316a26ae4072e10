"""Hold a row's labels as a tree of tokens, and decide which of its nodes to score. It imports no torch."""

import math
from collections.abc import Iterable
from itertools import accumulate

from ...requests import LOWEST_LOGPROB
from ..generate import shared_length

TOLERANCE = 1e-4  # of the probability: the most that pruning leaves to unscored labels
# The least that longer labels leave to a shorter one. Below it, float32's logprobs are only rounding.
_LEAST_SHARE = 1e-7

Node = tuple[int, ...]  # the tokens that follow the prompt


class LabelTree:
    """Hold labels as paths that share their starts. A last token is never fed to the model, so it is no node.

    The root is the last node that every label goes on from. What comes before it is as likely for one label as for
    another, and so is never scored.
    """

    def __init__(self, spellings: dict[str, Node]) -> None:
        self.spellings = spellings
        fed = [tokens[:-1] for tokens in spellings.values()]
        self.root = min(fed)[: shared_length(min(fed), max(fed))]
        self.depth = max(map(len, fed))
        branches: dict[Node, dict[int, None]] = {}
        for tokens in spellings.values():
            for length in range(len(self.root), len(tokens)):
                branches.setdefault(tokens[:length], {})[tokens[length]] = None
        # The tokens that may follow each node.
        self.branches = {node: list(tokens) for node, tokens in branches.items()}
        self.children = {
            node: [child for token in tokens if (child := (*node, token)) in branches]
            for node, tokens in branches.items()
        }
        # For each label that others start with: those, less any that start with one of them. A chat has none.
        self.longer: dict[Node, list[Node]] = {}
        self.outermost: set[Node] = set()  # the labels that start with no other
        whole = set(spellings.values())
        for tokens in spellings.values():
            starts = (tokens[:length] for length in range(len(tokens) - 1, 0, -1))
            if shorter := next((start for start in starts if start in whole), None):
                self.longer.setdefault(shorter, []).append(tokens)
            else:
                self.outermost.add(tokens)


class LabelSearch:
    """Own one row's search of a tree: `take` nodes and `record` their logprobs until it `has_ended`.

    With `prunes`, it goes in rounds, each of which scores every node whose probability reaches a threshold. The
    threshold moves only between rounds. So the nodes that are scored, and the scores, depend on the logprobs alone, and
    not on how many nodes the caller takes at once, or in which order.

    The labels below a node are together no likelier than it is. So the search ends once the nodes that are left hold
    at most TOLERANCE of what the labels that it has reached do, and no label's share is then further than that from
    what a full search gives.
    """

    def __init__(self, tree: LabelTree, prunes: bool) -> None:
        self.tree = tree
        self._prunes = prunes
        self._is_finite = True
        self._threshold = math.inf
        # Each node that is known and not scored is in one of these three.
        self._due: dict[Node | None, list[Node]] = {None: [tree.root]}  # by parent, the next one last
        self._taken: set[Node] = set()
        self._put_off: list[Node] = []
        self._edges: dict[Node, float] = {}  # the logprob of a path's last token
        self._reached = {tree.root: 0.0}  # with `prunes`, that of the whole path

    @property
    def has_ended(self) -> bool:
        return not self._due and not self._taken

    @property
    def has_due(self) -> bool:
        """Tell whether `take` has a node now. If it has none, recording those that were taken may bring more."""
        return any(parent not in self._taken for parent in self._due)

    def take(self) -> Node | None:
        """Hand out a node to score, whose parent has been recorded."""
        for parent in self._due:
            if parent not in self._taken:
                return self.take_child(parent)
        return None

    def take_child(self, parent: Node | None) -> Node | None:
        """Hand out one of a node's children to score. Unless the search prunes, they are due once it is taken."""
        if parent not in self._due:
            return None
        node = self._due[parent].pop()
        if not self._due[parent]:
            del self._due[parent]
        self._taken.add(node)
        if not self._prunes and self.tree.children[node]:
            self._due[node] = self.tree.children[node][::-1]
        return node

    def record(self, node: Node, logprobs: list[float]) -> None:
        """Take the logprobs of a node's branches. The root's may all be off by one constant, as logits are."""
        self._taken.remove(node)
        self._is_finite &= math.isfinite(sum(logprobs))
        edges = {(*node, token): one for token, one in zip(self.tree.branches[node], logprobs, strict=True)}
        self._edges |= edges
        if self._prunes:
            self._reached |= {path: self._reached[node] + one for path, one in edges.items()}
            self._sort_out(self.tree.children[node])
            if self.has_ended and self._is_finite:
                self._begin_round()

    def scores(self) -> dict[str, float] | None:
        """Return the log of each label's share, or None if a logprob was not finite.

        A label that the search did not reach gets LOWEST_LOGPROB, which is a share of 0.
        """
        if not self._is_finite:
            return None
        spellings = self.tree.spellings
        found = {label: self._score(tokens) for label, tokens in spellings.items() if tokens in self._edges}
        total = _log_sum(found.values())
        return {label: found[label] - total if label in found else LOWEST_LOGPROB for label in spellings}

    def _sort_out(self, nodes: list[Node]) -> None:
        for node in sorted(nodes, key=self._reached.__getitem__):
            if self._reached[node] >= self._threshold:
                self._due.setdefault(node[:-1], []).append(node)
            else:
                self._put_off.append(node)

    def _begin_round(self) -> None:
        """Set the threshold so as to leave only the least likely nodes, as many as the tolerance may yet cover."""
        left = sorted(self._reached[node] for node in self._put_off)
        labels = [logprob for path, logprob in self._reached.items() if path in self.tree.outermost]
        # The most that all the labels can hold. A node that is too likely beside that must be scored sooner or later.
        most = _log_sum(labels + left)
        shares = accumulate(math.exp(logprob - most) for logprob in left)
        for logprob, share in zip(left, shares, strict=True):
            if share > TOLERANCE / (1 + TOLERANCE):
                self._threshold = logprob
                nodes, self._put_off = self._put_off, []
                self._sort_out(nodes)
                return

    def _score(self, label: Node) -> float:
        """Sum a label's logprob, less that of the longer labels which start with it."""
        longer = [other for other in self.tree.longer.get(label, ()) if other in self._edges]
        goes_on = sum(math.exp(self._logprob(other, len(label))) for other in longer)
        return self._logprob(label, len(self.tree.root)) + math.log(max(1 - goes_on, _LEAST_SHARE))

    def _logprob(self, path: Node, after: int) -> float:
        return sum(self._edges[path[:length]] for length in range(after + 1, len(path) + 1))


def _log_sum(logprobs: Iterable[float]) -> float:
    """Add up probabilities that are given as logs, with the same rounding in any order."""
    values = list(logprobs)
    best = max(values)
    return best + math.log(math.fsum(math.exp(value - best) for value in values))
