"""Start another engine for a worker. Only this imports the HTTP client, which other commands should not wait for."""

from ...jobs.settings import Settings
from ..engine_client import EngineClient
from ..fetching import Fetcher
from .options import RemoteOptions


def start_remote(
    options: RemoteOptions, settings: Settings, allowed: tuple[str, ...] = (), replicas: int = 1
) -> tuple[EngineClient, Fetcher]:
    """Make the engine, and the fetcher that asks it about each job's model. Only a command can have replicas."""
    from ..engines.servers import ServerReplicas
    from .engine import RemoteEngine
    from .fetching import EngineFetcher

    engine = ServerReplicas(options, replicas) if options.command and replicas > 1 else RemoteEngine(options)
    return engine, EngineFetcher(engine, settings, allowed)
