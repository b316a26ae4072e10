"""Load the settings from arguments, then BATCHLINE_* variables, then a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError, field_validator

from ..storage.errors import Refused
from .webhooks.signing import signing_key
from .webhooks.urls import parse_host


class Settings(BaseModel):
    """Say where an installation keeps things, and how patient it is. Its repr shows no secret."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    home: Path = Path("~/.local/share/batchline")
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    store_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    engine_api_key: str | None = Field(default=None, repr=False)
    engine_down_seconds: float = Field(default=180, ge=1)
    lease_seconds: float = Field(default=30, ge=1)
    give_up_seconds: float = Field(default=1800, gt=0)
    shared_disk: bool = False
    step_seconds: float = Field(default=300, ge=1)
    form_seconds: float = Field(default=60, ge=1)
    log_seconds: float = Field(default=30, gt=0)
    query_memory: ByteSize = Field(default=ByteSize(2 * 10**9), ge=400 * 10**6)
    query_disk: ByteSize = Field(default=ByteSize(100 * 10**9), ge=10**6)
    query_seconds: float = Field(default=3600, ge=1)
    aliases: dict[str, str] = {}
    webhook_secret: str | None = Field(default=None, repr=False)
    webhook_hosts: list[str] = []

    @field_validator("webhook_secret")
    @classmethod
    def _check_secret(cls, secret: str | None) -> str | None:
        if secret:
            signing_key(secret)
        return secret

    @field_validator("webhook_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, given: Any) -> Any:
        """Split a variable's hosts, which have commas between them."""
        return given.replace(",", " ").split() if isinstance(given, str) else given

    @field_validator("webhook_hosts")
    @classmethod
    def _check_hosts(cls, entries: list[str]) -> list[str]:
        return [parse_host(entry) for entry in entries]


def load_settings(config: str | os.PathLike[str] | None = None, **given: Any) -> Settings:
    config = config or os.environ.get("BATCHLINE_CONFIG")
    try:
        written = tomllib.loads(Path(config).expanduser().read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read the config file {config}: {error}") from error
    from_file = {
        name.lower().replace("-", "_").removeprefix("batchline_"): value for name, value in written.items()
    }
    from_variables = {
        name: value
        for name in Settings.model_fields
        if (value := os.environ.get(f"BATCHLINE_{name.upper()}"))
    }
    try:
        settings = Settings.model_validate(from_file | from_variables | given)
    except ValidationError as error:
        first = error.errors()[0]  # its input is left out, since it may be a secret
        problem = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refused(f"setting {first['loc'][0]}: {problem.removeprefix('Value error, ')}") from None
    settings.home = settings.home.expanduser().absolute()
    return settings
