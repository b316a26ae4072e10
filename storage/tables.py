"""Define the database's tables.

Times are seconds since 1970 on the database's clock. Free text is stored as JSON, which unlike a text
column can hold NUL and lone surrogates.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    exists,
    or_,
)

ACTIVE = ("queued", "initialized", "model_loaded")
ENDED = ("finished", "failed", "cancelled")
TOKEN_COUNTERS = ("prompt_tokens", "cached_tokens", "completion_tokens")
COUNTERS = ("succeeded", "failed", "truncated", "reused", "repeated", "skipped", *TOKEN_COUNTERS)
SPENT = (*TOKEN_COUNTERS, "device_seconds")
QUARTER_SECONDS = 900  # of an hour. In every time zone, a day starts on one

metadata = MetaData()
_Json = JSON(none_as_null=True)
_Serial = BigInteger().with_variant(Integer, "sqlite")


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _belongs_to(name: str, target: str) -> Column[Any]:
    return Column(name, ForeignKey(target, ondelete="CASCADE"), nullable=False, index=True)


def _lease_columns() -> list[Column[Any]]:
    """Make the columns of a table whose rows are pieces of work. See jobs/leases.py."""
    return [_required("attempt", Integer, default=0), Column("owner", Text), Column("lease_until", Double)]


def _numbered(name: str, *items: Any) -> Table:
    # Workers remember these ids, so SQLite must not use a deleted one again.
    return Table(name, metadata, Column("id", _Serial, primary_key=True), *items, sqlite_autoincrement=True)


jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    _required("name", _Json),  # of the input
    Column("key", Text, unique=True),  # the hash of --key
    _required("identity", Text, index=True),  # the hash of the input and the options
    _required("options", _Json),
    _required("seed", BigInteger),
    _required("queue", Text),
    _required("priority", Integer),
    _required("status", Text, index=True),
    Column("error", _Json),
    _required("total", BigInteger, default=0),  # this and the counters are the sums of its phases'
    *(_required(name, BigInteger, default=0) for name in COUNTERS),
    Column("device_seconds", Double, default=0.0),  # null in a job of a release that did not measure them
    _required("created_at", Double, index=True),
    _required("turn_at", Double),  # when a shard of it was last claimed, so that jobs can take turns
    Column("ended_at", Double),
    # Its identity, while it belongs to a `run` that has yet to write its results. No other worker takes it.
    Column("run_key", Text, index=True, unique=True),
    Column("expires_at", Double, index=True),  # set for a direct request, which is never listed
    Column("schedule_id", ForeignKey("schedules.id", ondelete="SET NULL"), index=True),
    Column("given_name", Text, index=True),  # its --name
    Column("submission", Text),  # the same in jobs whose files were submitted together
    Column("place", Integer),  # of its file among those
    Column("sample_of", Text, index=True),  # for a --sample, the identity of the whole job
    # Set if it has rows in `repeats`: the job whose answers serve for those beside its own. A sample's, or itself.
    Column("answers_from", Text),
    Column("notify", Text),  # its --notify. It may hold a token, so it is never shown whole
    CheckConstraint(f"status IN {ACTIVE + ENDED}", name="known_status"),
    CheckConstraint(f"(ended_at IS NULL) = (status IN {ACTIVE})", name="ended_when_not_active"),
    CheckConstraint("status != 'failed' OR error IS NOT NULL", name="failure_has_a_cause"),
    CheckConstraint("succeeded + failed <= total", name="no_row_counted_twice"),
)
_NOT_ENDED = jobs.c.ended_at.is_(None)
Index(
    "ix_jobs_turn",
    jobs.c.queue,
    jobs.c.priority.desc(),
    jobs.c.turn_at,
    postgresql_where=_NOT_ENDED,
    sqlite_where=_NOT_ENDED,
)

events = _numbered(
    "events", _belongs_to("job_id", "jobs.id"), _required("status", Text), _required("at", Double)
)

# See jobs/queue/phases.py. The lease is for planning one.
phases = _numbered(
    "phases",
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    _required("number", Integer),  # from 0, in the order in which they were made
    _required("kind", Text),
    Column("options", _Json),  # those that take the place of its job's
    _required("state", Text, index=True),
    _required("interim", Boolean),  # its rows are never the job's results
    Column("note", _Json),  # what its planner decided, and how far it has come
    _required("news", BigInteger, default=1),  # raised by each change of its job, while it is waiting
    _required("seen", BigInteger, default=0),  # the news as of its planner's last turn
    _required("failures", Integer, default=0),  # turns in a row that ended in the death of their worker
    Column("name", Text),  # of its table, if it makes one
    _required("table_rows", BigInteger, default=0),
    Column("table_schema", LargeBinary),  # as Arrow serialises it
    *(_required(name, BigInteger, default=0) for name in ("total", *COUNTERS)),
    Column("device_seconds", Double, default=0.0),
    *_lease_columns(),
    UniqueConstraint("job_id", "number", name="one_phase_in_each_place"),
    CheckConstraint("state IN ('waiting', 'filed', 'superseded')", name="known_phase_state"),
)

# The Parquet files that make up a phase's table. See jobs/results/pieces.py.
pieces = Table(
    "pieces",
    metadata,
    Column("phase_id", ForeignKey("phases.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("key", Text),
    _required("sha256", Text),
    _required("rows", Integer),
)

# One row for each model that a job names. The first worker to take it fills in the rest.
job_models = _numbered(
    "job_models",
    _belongs_to("job_id", "jobs.id"),
    _required("model", Text),
    Column("revision", Text),  # that its phases ask for
    Column("commit", Text),
    Column("fingerprint", Text),
    Column("precision", Text),
    Column("classes", _Json),  # a classifier's, in the order of its probabilities
)

shards = _numbered(
    "shards",
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("job_model_id", ForeignKey("job_models.id", ondelete="CASCADE")),  # null: its rows do not run here
    _required("phase", Integer, default=0),  # its number
    _required("window", Integer),  # every row of a window comes before every row of the next
    _required("key", Text),
    _required("sha256", Text),
    _required("rows", Integer),
    _required("saved", Integer, default=0),
    _required("open", Boolean),
    _required("failures", Integer, default=0),  # leases that have lapsed since a row of it last succeeded
    *_lease_columns(),
    Column("error", _Json),  # why its unsaved rows will not run
    Index("ix_shards_window", "job_id", "window"),
    Index("ix_shards_claim", "job_model_id", "open", "id"),
    CheckConstraint("saved <= rows", name="no_row_saved_twice"),
    CheckConstraint("(owner IS NULL) = (lease_until IS NULL)", name="lease_has_an_owner"),
)

# Rows that a worker leaves to others. See jobs/queue/declines.py.
declines = Table(
    "declines",
    metadata,
    Column("job_model_id", ForeignKey("job_models.id", ondelete="CASCADE"), primary_key=True),
    Column("shard_id", BigInteger, primary_key=True),  # 0 for all its shards
    Column("worker_id", Text, primary_key=True),
    _required("reason", _Json),
    _required("blames", Text),
    _required("until", Double),  # when the worker tries again
    Column("stranded_since", Double),  # from when on it has found that every other worker declines them too
)

# A part holds either rows that succeeded or rows that failed, so that `retry` can drop the latter whole.
parts = _numbered(
    "parts",
    _belongs_to("shard_id", "shards.id"),
    _required("key", Text, unique=True),
    _required("sha256", Text),
    _required("holds_lines", Boolean, default=False),  # of the results, as older releases stored them
    _required("row_numbers", _Json),
    *(_required(name, BigInteger, default=0) for name in COUNTERS),
    Column("causes", _Json),  # of failed rows: {cause: [rows, one whole message]}
    Column("saved_at", Double),  # by a worker. None for rows that never ran, and in parts of older releases
)

# Where a job's results are to be written when it ends.
outputs = Table(
    "outputs",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    _required("location", _Json),
    _required("state", Text, index=True, default="due"),
    Column("error", _Json),
    *_lease_columns(),
    _required("tries", Integer, default=0),
    _required("not_before", Double, default=0),
    CheckConstraint("state IN ('due', 'written', 'failed')", name="known_output_state"),
)

# The Parquet files of an output that is a folder, while it is being written. See jobs/outputs/folders/sharing.py.
output_parts = _numbered(
    "output_parts",
    _belongs_to("job_id", "outputs.job_id"),
    _required("number", Integer),
    _required("start", Integer),  # its first window, or in a pipeline its first piece
    _required("stop", Integer),
    Column("name", Text),  # of its file, once that is staged
    Column("layout", _Json),  # the columns that it has, or is to have
    *_lease_columns(),
)

# What --reuse copies. An answer lives as long as the latest job that used it.
answers = Table(
    "answers",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    _belongs_to("job_id", "jobs.id"),
    _required("result", LargeBinary),
)

# See jobs/queue/repeats.py.
repeats = Table(
    "repeats",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("prompt_hash", BigInteger, primary_key=True),
)

schedules = _numbered(
    "schedules",
    _required("name", Text, unique=True),
    _required("input", _Json),
    Column("output", _Json),
    _required("cron", Text),
    _required("tz", Text),
    _required("options", _Json),
    Column("next_at", Double),  # null while it is paused
    Column("notify", Text),  # for its jobs, and for its ticks that fail
)

ticks = _numbered(
    "ticks",
    _belongs_to("schedule_id", "schedules.id"),
    _required("due_at", Double),
    _required("fired_at", Double),
    _required("missed", Integer),  # earlier ticks that fell due while no worker was running
    _required("outcome", Text, index=True),
    Column("detail", _Json),
    Column("jobs", _Json),
    *_lease_columns(),
    CheckConstraint(
        "outcome IN ('starting', 'submitted', 'skipped', 'no_input', 'failed')", name="known_outcome"
    ),
)

# Jobs that may have objects in the store but have no row in `jobs`: being submitted, or deleted.
unfiled = Table(
    "unfiled", metadata, Column("job_id", Text, primary_key=True), _required("touched_at", Double)
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    _required("state", _Json),
    _required("heartbeat_at", Double),
    _required("alive_until", Double),
)

formations = Table(
    "formations",
    metadata,
    Column("name", Text, primary_key=True),  # of the group
    _required("lineup", _Json),
    *_lease_columns(),
)

uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    _required("name", _Json),
    _required("purpose", Text),
    _required("bytes", BigInteger),
    _required("created_at", Double),
    Column("expires_at", Double, index=True),
)

# A form of the web page, as it was last sent. See jobs/api/drafts.py.
drafts = Table(
    "drafts",
    metadata,
    Column("id", Text, primary_key=True),
    _required("content", _Json),
    Column("outcome", _Json),  # of its last check or submission
    _required("saved_at", Double, index=True),
)

# The form that made a job. Its files are kept for as long as the job is, so that another can start from it.
job_forms = Table(
    "job_forms",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    _required("draft_id", Text, index=True),
    _required("fields", _Json),
    _required("warnings", _Json),
    Column("input_id", ForeignKey("uploads.id"), nullable=False, index=True),
    Column("examples_id", ForeignKey("uploads.id"), index=True),
)

UPLOAD_IS_HELD = or_(
    exists().where(job_forms.c.input_id == uploads.c.id),
    exists().where(job_forms.c.examples_id == uploads.c.id),
)

# A job that came through the HTTP API. With neither job_id nor outcome, its file is still being read.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),  # its job's
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), index=True),
    _required("upload_id", Text),
    _required("request", _Json),
    _required("options", _Json),
    _required("created_at", Double, index=True),
    *_lease_columns(),  # for the server that is reading its file
    Column("outcome", _Json),  # how it ended, if it has no job to tell
    Column("keep_seconds", Double),  # its result files, after it has ended
    _required("output_deleted", Boolean, default=False),
    _required("errors_deleted", Boolean, default=False),
    Column("notify", Text),  # for its job, or for its end if it never has one
)

BATCH_IS_UNREAD = batches.c.job_id.is_(None) & batches.c.outcome.is_(None)

# Events for a --notify URL. See jobs/webhooks/events.py.
webhooks = _numbered(
    "webhooks",
    _required("event_id", Text),
    _required("type", Text),
    _required("data", _Json),
    _required("created_at", Double),
    Column("job_id", ForeignKey("jobs.id", ondelete="SET NULL"), index=True),
    Column("tick_id", ForeignKey("ticks.id", ondelete="SET NULL"), index=True),
    Column("url", Text),
    _required("receiver", Text),  # as much of the URL as may be shown
    _required("state", Text, index=True, default="due"),
    Column("error", _Json),  # of the last try
    *_lease_columns(),  # each attempt is one try
    _required("not_before", Double, default=0),
    CheckConstraint("state IN ('due', 'sent', 'failed')", name="known_webhook_state"),
    CheckConstraint("(url IS NOT NULL) = (state = 'due')", name="url_kept_while_due"),
)

# Counts that no job holds any more, so that the metrics never go down.
totals = Table("totals", metadata, Column("name", Text, primary_key=True), _required("count", BigInteger))

# See jobs/ledger.py.
usage = Table(
    "usage",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("quarter", BigInteger, primary_key=True, autoincrement=False, index=True),  # counted from 1970
    Column("name", Text),
    Column("schedule", Text),
    *(_required(name, BigInteger) for name in ("rows", *TOKEN_COUNTERS)),
    _required("device_seconds", Double),
)

LEASED = (shards, outputs, output_parts, ticks, batches, formations, phases, webhooks)
