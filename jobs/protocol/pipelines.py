"""Define the phases that a task file lists. They are stored with their job, so their names are a stored format."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

INPUT = "input"  # the name of the table that holds the job's input
MAX_PHASES = 50
MAX_QUERY = 1 << 20  # characters

Kind = Literal["ask", "sql", "chunk", "reduce"]
_STRICT = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Chunking(BaseModel):
    """Say how a phase cuts the texts of one column."""

    model_config = _STRICT

    column: str
    tokens: Annotated[int, Field(ge=8, le=10**8)]
    overlap: Annotated[int, Field(ge=0)] = 0


class Reduction(BaseModel):
    """Say which rows a phase sums up together, and which of their cells are its `items`."""

    model_config = _STRICT

    by: list[str] = []  # with none, the whole table is one group
    column: str
    tokens: Annotated[int, Field(ge=16, le=10**8)] | None = None  # in one prompt. None: as the context allows


class Phase(BaseModel):
    """Hold one phase of a pipeline. With no query, chunking or reduction, it asks a model about each row."""

    model_config = _STRICT

    name: str
    source: str  # the phase that it reads, or INPUT. A query reads whichever it names
    options: dict[str, JsonValue] = {}  # a job's, for its model and its rows
    sql: Annotated[str, Field(min_length=1, max_length=MAX_QUERY)] | None = None
    chunk: Chunking | None = None
    reduce: Reduction | None = None

    @property
    def kind(self) -> Kind:
        return "sql" if self.sql else "chunk" if self.chunk else "reduce" if self.reduce else "ask"

    @property
    def asks_a_model(self) -> bool:
        return self.kind in ("ask", "reduce")

    @property
    def wording(self) -> str:
        """Join all the text in which the phase can name a column."""
        texts = [self.sql, *map(self.options.get, ("template", "system", "query"))]
        texts += [self.chunk.column] if self.chunk else []
        texts += [*self.reduce.by, self.reduce.column] if self.reduce else []
        return "\n".join(str(text) for text in texts if text)
