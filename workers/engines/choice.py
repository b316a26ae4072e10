"""Check which engine a command or a program asks for. Both name its options alike."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ...engine.options import DTYPES, KV_CACHE_DTYPES, QUANTISATIONS, EngineOptions
from ...jobs.settings import Settings
from ...storage.errors import Refused
from ..group.ranks import LOAD_PATIENCE
from ..remote.options import RemoteOptions

MAX_CONCURRENCY = 8192
MAX_REPLICAS = 256
_OWN = tuple(field.name for field in fields(EngineOptions))
_ACROSS_HOSTS = ("group", "ranks", "layers", "max_layers", "net_interface")
_RATES = ("requests_per_minute", "tokens_per_minute")
_TUNING = ("engine_name", "max_concurrency", *_RATES)
ENGINE_OPTIONS = (*_OWN, "engine", "engine_command", *_TUNING)
_CHOICES = {
    "device": ("auto", "cpu", "cuda", "mps"),
    "dtype": DTYPES,
    "quantize": QUANTISATIONS,
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "kernels": ("auto", "plain"),
}
_COUNTS = {  # each with the most that it may be
    **dict.fromkeys(("threads", "pipeline", "tensor", "kv_cache", "max_batch_tokens", "max_context")),
    "replicas": MAX_REPLICAS,
    "max_concurrency": MAX_CONCURRENCY,
}


@dataclass(frozen=True)
class EngineChoice:
    """Say which engine to start. With another engine, only `replicas` and `trust_remote_code` of `own` apply."""

    own: EngineOptions
    remote: RemoteOptions | None = None


def choose_engine(given: Mapping[str, Any], stated: Collection[str], settings: Settings) -> EngineChoice:
    """Check the engine's options among those given. Refuse any that the user has `stated` and that has no effect."""
    values = {name: given[name] for name in ENGINE_OPTIONS if given.get(name) is not None}
    for name, value in values.items():
        if expected := _expected_instead(name, value):
            raise Refused(f"{name} should be {expected}.")
    own = EngineOptions(**{name: value for name, value in values.items() if name in _OWN})
    url, command = values.get("engine"), values.get("engine_command")
    if url is None and command is None:
        _refuse(stated, _TUNING, "goes with --engine or --engine-command")
        return EngineChoice(own)
    if url is not None and command is not None:
        raise Refused("give --engine or --engine-command, not both.")
    only_ours = [name for name in (*_OWN, *_ACROSS_HOSTS) if name not in ("replicas", "trust_remote_code")]
    _refuse(stated, only_ours, "is only for batchline's own engine")
    if url is not None:
        _refuse(stated, ["replicas"], "is for servers that --engine-command starts, and --engine names one")
    remote = RemoteOptions(
        url=url,
        command=command,
        key=settings.engine_api_key and settings.engine_api_key.strip(),
        name=values.get("engine_name"),
        max_concurrency=values.get("max_concurrency", RemoteOptions.max_concurrency),
        requests_per_minute=values.get("requests_per_minute"),
        tokens_per_minute=values.get("tokens_per_minute"),
        down_seconds=settings.engine_down_seconds,
        load_seconds=LOAD_PATIENCE * settings.step_seconds,
        trust_remote_code=own.trust_remote_code,
        logs=settings.home / "engines",
    )
    return EngineChoice(own, remote)


def take_engine_choice(given: dict[str, Any], settings: Settings) -> EngineChoice:
    """Remove the engine's options from those that a program gave, and check them."""
    values = {name: value for name in ENGINE_OPTIONS if (value := given.pop(name, None)) is not None}
    return choose_engine(values, values, settings)


def _expected_instead(name: str, value: Any) -> str | None:
    """Say what an option should be, if this value will not do. The value is left out, since it may hold a secret."""
    if name in _CHOICES and value not in _CHOICES[name]:
        return f"one of {', '.join(_CHOICES[name])}"
    if name in _COUNTS and not (type(value) is int and 0 < value <= (_COUNTS[name] or math.inf)):
        return f"a whole number from 1 to {_COUNTS[name]}" if _COUNTS[name] else "a whole number above 0"
    if name in _RATES and not (type(value) in (int, float) and 0 < value < math.inf):
        return "a number above 0"
    if name in ("engine", "engine_command", "engine_name") and not isinstance(value, str):
        return "a string"
    return None


def _refuse(stated: Collection[str], names: Collection[str], why: str) -> None:
    for name in names:
        if name in stated:
            raise Refused(f"--{name.replace('_', '-')} {why}.")
