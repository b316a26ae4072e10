"""Learn of each job's model from another engine, which has the weights itself."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import JobOptions
from ...jobs.queue.offers import Offer
from ...jobs.settings import Settings
from ...models.checkpoints.contents import chats, class_names, embeds, reads_the_clock
from ...models.checkpoints.files import Checkpoint
from ...models.errors import ModelError, WorkerLacks
from ...storage.errors import BatchlineError, Refused
from ..engine_client import Unloadable
from ..engines.servers import ServerReplicas
from ..fetching import Fetch, Fetcher
from .engine import RemoteEngine
from .routes import tokenizer_folder

# Earlier releases let these servers put the checkpoint's sampling settings in the place of a row's.
CORRECTIONS = " as the row states"


class EngineFetcher(Fetcher):
    """Stand in for a fetcher under another engine. It asks anew for each job, since a server may have changed."""

    def __init__(
        self, engine: RemoteEngine | ServerReplicas, settings: Settings, allowed: tuple[str, ...] = ()
    ) -> None:
        super().__init__(engine.options.trust_remote_code, settings.home, allowed)
        self._aliases = settings.aliases
        self.engine = engine

    def check(self, options: JobOptions) -> None:
        needy = [(one, name) for one in options.asking if _needing_probabilities(one) for name in one.models]
        for own, name in reversed(needy):
            try:
                self.describe(resolve_model(name, self._aliases), own)
            except Unloadable as error:
                raise BatchlineError(f"cannot load {name}: {error}.") from None
            except ModelError as error:
                raise Refused(f"{error}.") from None

    def lacks_embedder(self, name: str) -> bool:
        with suppress(ModelError):
            route = self.engine.meet(_stand_in(name), insists=False)
            # A command gives no route. Its flags are for the model that answers, and seldom suit an embedder.
            if route and route.server.card_of(name):
                return False
        folder = tokenizer_folder(name, self.trusted)
        return bool(folder and embeds(folder))

    def named(self, name: str, revision: str | None) -> Fetch:
        return Fetch(name, lambda _: self.describe(name, JobOptions(revision=revision)))

    def _fetch_for(self, offer: Offer) -> Fetch:
        return Fetch(offer.model, lambda _: self.describe(offer.model, offer.options))

    def describe(self, name: str, options: JobOptions) -> Checkpoint:
        """Describe a model, or raise ModelError if the engine cannot run a job with these options on it."""
        if options.revision:
            raise WorkerLacks("only batchline's own engine can be asked for a --revision")
        model = _stand_in(name)
        is_embedder = options.embedder and name == resolve_model(options.embedder, self._aliases)
        needing = () if is_embedder else _needing_probabilities(options)
        route = self.engine.meet(model, insists=bool(needing))
        if route and needing and (why := route.why_no_probabilities()):
            raise ModelError(f"{needing[0]} needs each label's probability, and {why}")
        folder = route and route.by_tokens and route.by_tokens.folder
        if not route:  # its server has yet to be started, on this very name
            folder = tokenizer_folder(name, self.trusted)
        if not route or route.server.has_own_defaults:
            model = replace(model, corrections=CORRECTIONS)
        if not folder:
            return model
        return replace(model, chats=chats(folder), dated=reads_the_clock(folder), classes=class_names(folder))


def _stand_in(name: str) -> Checkpoint:
    """Describe a model of which only the name is known."""
    return Checkpoint(
        name, Path(), None, hashlib.sha256(name.encode()).hexdigest(), {}, None, dated=False, chats=True
    )


def _needing_probabilities(options: JobOptions) -> Sequence[str]:
    return [
        flag
        for own in options.asking
        for flag, value in (
            ("--calibrate", own.calibrations),
            ("--cascade", own.cascade and not own.cascade_learns),
        )
        if value
    ]
