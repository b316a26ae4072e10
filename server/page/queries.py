"""Define the query parameters that a page and its JSON have in common."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from ...jobs.watching.overview import JobFilter
from ...jobs.watching.result_pages import RowsWanted

PHASE = r"^[A-Za-z0-9_]{0,63}$"  # so it can stand in the name of a download


class _JobsQuery(BaseModel):
    """Say which page of which jobs."""

    status: str = ""
    queue: str = Field("", max_length=200)
    search: str = Field("", max_length=200)
    page: int = Field(1, ge=1)

    def as_filter(self) -> JobFilter:
        return JobFilter(self.status, self.queue, self.search)


class _JobQuery(BaseModel):
    """Say which of a job's rows, and which of its questions against which gold column."""

    after: str = ""
    before: str = ""
    failed: bool = False
    phase: str = Field("", pattern=PHASE)
    limit: int = Field(20, ge=1, le=1000)
    question: str | None = None
    gold: str | None = Field(None, max_length=1000)

    def rows(self) -> RowsWanted:
        return RowsWanted(self.limit, self.after, self.before, self.failed, self.phase)


JobsQuery = Annotated[_JobsQuery, Query()]
JobQuery = Annotated[_JobQuery, Query()]
PhaseName = Annotated[str, Query(pattern=PHASE)]
