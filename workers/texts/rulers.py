"""Find each model's tokenizer for a planner, with no weights and no torch."""

from collections.abc import Iterator
from copy import copy
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from ...jobs.phases.texts.measuring import Ruler, RulerOf
from ...models.checkpoints.contents import CODE, DESCRIPTIONS, files_in
from ...models.checkpoints.files import Checkpoint, base_of, blaming, is_adapter, locate, stamp
from ...models.errors import ModelError, WorkerLacks
from ...models.text.control_tokens import ControlTokens, is_shielded
from ...storage.errors import Refused, Unavailable
from ..engine_client import Unloadable
from ..fetching import Fetcher
from .exporting import ExportedTokenizer, TokenizerFiles, export_tokenizer

if TYPE_CHECKING:
    from ..engines.servers import ServerReplicas
    from ..remote.engine import RemoteEngine

KEPT_TOKENIZERS = 4
SLICE = 1 << 18  # characters that are tokenised at once, each of which takes some 250 bytes
_ADVICE = "Name a model that has a config.json and a tokenizer.json, on the hub or in a folder."


def rulers(fetcher: Fetcher, max_context: int | None = None) -> RulerOf:
    """Make the function that gives a planner its rulers.

    Each call looks for the model's files again, and may block. A tokenizer is loaded again only if they have changed.
    """

    @lru_cache(KEPT_TOKENIZERS)
    def load(files: TokenizerFiles, _stamps: tuple[str, ...]) -> TokenizerRuler:
        return TokenizerRuler(export_tokenizer(files))

    def ruler_of(name: str, revision: str | None) -> Ruler:
        problem = f"cannot count tokens for {name}"
        try:
            _check_allowed(fetcher, name, problem)
            served, servers_context = _ask_server(fetcher, name)
            files = _find_files(fetcher, str(served) if served else name, revision, problem)
            ruler = copy(load(files, _stamps_of(files)))
        except (ModelError, OSError) as error:
            if _may_pass(error, fetcher):
                raise Unavailable(f"{problem}: {error}.") from error
            raise Refused(f"{problem}: {error}. {_ADVICE}") from error
        ruler.context = min(filter(None, (ruler.context, servers_context, max_context)), default=None)
        return ruler

    return ruler_of


def _check_allowed(fetcher: Fetcher, name: str, problem: str) -> None:
    if not fetcher.allows(name):
        raise Unavailable(f"{problem}: this worker's --allow-model does not cover {name[:200]}.")


def _other_engine(fetcher: Fetcher) -> "RemoteEngine | ServerReplicas | None":
    from ..remote.fetching import EngineFetcher  # whose HTTP client no command should wait for as it starts

    return fetcher.engine if isinstance(fetcher, EngineFetcher) else None


def _ask_server(fetcher: Fetcher, name: str) -> tuple[Path | None, int | None]:
    """Return the tokenizer's folder and the context, as far as another engine's server or command reveals them."""
    engine = _other_engine(fetcher)
    model = Checkpoint(name, Path(), None, name, {}, None, dated=False)
    route = engine.meet(model, insists=False) if engine else None
    if not route:
        return None, engine.options.stated_context if engine else None
    card = route.server.card_of(route.model)
    return route.by_tokens.folder if route.by_tokens else None, card.max_model_len if card else None


def _find_files(fetcher: Fetcher, name: str, revision: str | None, problem: str) -> TokenizerFiles:
    """Fetch a model's config and tokenizer. Unlike `find_description`, it takes a model that has no weights."""
    trusted = fetcher.trusted
    runs_elsewhere = _other_engine(fetcher) is not None
    patterns = DESCRIPTIONS + CODE if trusted else DESCRIPTIONS
    folder = locate(name, revision, patterns)
    if not is_adapter(name, folder):
        return TokenizerFiles(folder, None, trusted, runs_elsewhere)
    base, base_revision = base_of(name, folder)
    _check_allowed(fetcher, base, problem)
    with blaming(base):
        return TokenizerFiles(locate(base, base_revision, patterns), folder, trusted, runs_elsewhere)


def _stamps_of(files: TokenizerFiles) -> tuple[str, ...]:
    folders = filter(None, (files.folder, files.adapter))
    return tuple(stamp(path) for folder in folders for path in files_in(folder, DESCRIPTIONS + CODE))


def _may_pass(error: Exception, fetcher: Fetcher) -> bool:
    """Say whether a later try, or another worker, may get the tokenizer."""
    from huggingface_hub.errors import OfflineModeIsEnabled  # which is slow to import

    if isinstance(error, OSError | Unloadable):
        return True
    if not _other_engine(fetcher):
        return isinstance(error, WorkerLacks)
    # A server's name for its model often leads to no files on any worker. Only a failed download has a cause.
    has_cause = error.__cause__ is not None and not isinstance(error.__cause__, OfflineModeIsEnabled)
    return isinstance(error, WorkerLacks) and has_cause


class TokenizerRuler:
    """Own one model's tokenizer, and measure texts with it as the engine would tokenise a cell."""

    def __init__(self, exported: ExportedTokenizer) -> None:
        self.context = exported.context
        self._tokenizer = tokenizer = Tokenizer.from_str(exported.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        like_transformers = SimpleNamespace(
            is_fast=True,
            backend_tokenizer=tokenizer,
            added_tokens_decoder=tokenizer.get_added_tokens_decoder(),
            unk_token_id=exported.unknown,
            convert_tokens_to_ids=lambda names: list(map(tokenizer.token_to_id, names)),
        )
        self._controls = ControlTokens(like_transformers, exported.controls)

    def token_ends(self, texts: list[str]) -> list[list[int]]:
        return [list(accumulate((end for _, end in spans), max)) for spans in self._spans(texts)]

    def count(self, texts: list[str]) -> list[int]:
        return list(map(len, self._spans(texts)))

    def _spans(self, texts: list[str]) -> Iterator[list[tuple[int, int]]]:
        """Yield where each text's tokens stand. Texts are tokenised together, a slice at a time."""
        reached = zip(accumulate(map(len, texts)), texts, strict=True)
        for _, some in groupby(reached, lambda pair: pair[0] // SLICE):
            shielded = [self._controls.shield(text) for _, text in some]
            plain = [text for text in shielded if not is_shielded(text)]
            encodings = iter(self._tokenizer.encode_batch(plain, add_special_tokens=False))
            for text in shielded:
                if is_shielded(text):
                    yield self._controls.encode(text, add_special_tokens=False)[1]
                else:
                    yield next(encodings).offsets
