"""Start the engine of a worker, a `run` or a session."""

from ...jobs.settings import Settings
from ..engine_client import EngineClient
from ..fetching import Fetcher
from ..group.across_hosts import AcrossHosts
from ..group.group import Group
from ..group.replicas import start_groups
from ..remote.starting import start_remote
from .choice import EngineChoice


def start_engine(
    choice: EngineChoice, settings: Settings, allowed: tuple[str, ...] = (), hosts: AcrossHosts | None = None
) -> tuple[EngineClient, Fetcher]:
    """Start an engine without waiting for it, and return it with the fetcher of its models.

    It loads only the models that match a pattern in `allowed`, if that has any. `hosts` is for ranks that span several.
    """
    own = choice.own
    if choice.remote:
        return start_remote(choice.remote, settings, allowed, own.replicas or 1)
    if hosts:
        return Group(own, settings.step_seconds, hosts), hosts.fetcher
    ranks = start_groups(own, settings.step_seconds, settings.form_seconds)
    return ranks, Fetcher(own.trust_remote_code, settings.home, allowed)
