"""The options that a job is submitted with."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from ...storage.errors import Refused
from .parameters import check_given

QUEUE_NAME = r"^[A-Za-z0-9][\w.-]{0,63}$"


def _share(value: Any) -> Any:
    """A bare 5 could be rows or percent, and a bare 1 could be all of them."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip().removesuffix("%").replace(",", ".")) / 100
    if isinstance(value, str) and not 0 <= float(value) < 1:
        raise ValueError("should be a share of the rows, such as 5%")
    return value


class JobOptions(BaseModel):
    """What applies to every row of a job. They are stored with it, so their names are a stored format."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    model: str | None = None
    revision: Annotated[str, Field(pattern=r"^\w[\w./-]{0,199}$")] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    set: dict[str, JsonValue] = {}
    default: dict[str, JsonValue] = {}
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    queue: Annotated[str, Field(pattern=QUEUE_NAME)] = "default"
    strict: bool = False
    profile: Literal["trace", "torch"] | None = None
    reuse: bool = False
    max_failed: Annotated[float, BeforeValidator(_share), Field(ge=0, le=1)] | None = None
    encoding: str | None = None
    quoting: bool | None = None  # in a CSV. None: yes, but refuse a file where that is in doubt
    template: str | None = None
    system: str | None = None
    query: str | None = None  # a template too, for the first text of a pair
    generation_config: bool = False

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "JobOptions":
        try:
            options = cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise Refused(
                f"job option {first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}"
            ) from None
        if options.system is not None and options.template is None:
            raise Refused(
                "--system goes with --template. In a file of chat rows, each row has its own messages."
            )
        if options.query is not None and (options.template is None or options.system is not None):
            raise Refused(
                "--query goes with --template, which makes the text to score, and not with --system."
            )
        check_given("--set", options.set)
        check_given("--default", options.default)
        return options

    def stored(self) -> dict[str, Any]:
        """Defaults are left out, so that adding an option does not change the identity of older jobs."""
        return self.model_dump(exclude_defaults=True)
