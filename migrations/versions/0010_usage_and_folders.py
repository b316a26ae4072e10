"""Record what jobs use, and let several workers write one output."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

# All that an earlier job has used is entered at the time of its end. Its devices' time was not measured.
_ENTER_EARLIER_JOBS = """
INSERT INTO usage (job_id, quarter, name, schedule, rows,
    prompt_tokens, cached_tokens, completion_tokens, device_seconds)
SELECT jobs.id, {quarter}, jobs.given_name, schedules.name,
    (SELECT coalesce(sum(succeeded - skipped), 0) FROM phases
     WHERE job_id = jobs.id AND state != 'superseded' AND (NOT interim OR phases.name IS NOT NULL)),
    jobs.prompt_tokens, jobs.cached_tokens, jobs.completion_tokens, 0
FROM jobs LEFT JOIN schedules ON schedules.id = jobs.schedule_id
WHERE jobs.expires_at IS NULL AND (jobs.succeeded > jobs.skipped OR jobs.prompt_tokens > 0)
"""


def upgrade() -> None:
    op.add_column("jobs", sa.Column("device_seconds", sa.Double))
    op.add_column("phases", sa.Column("device_seconds", sa.Double))
    counts = ("rows", "prompt_tokens", "cached_tokens", "completion_tokens")
    op.create_table(
        "usage",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("quarter", sa.BigInteger, primary_key=True, autoincrement=False, index=True),
        sa.Column("name", sa.Text),
        sa.Column("schedule", sa.Text),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.Column("device_seconds", sa.Double, nullable=False),
    )
    quarter = "coalesce(jobs.ended_at, jobs.turn_at) / 900"
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    op.execute(
        _ENTER_EARLIER_JOBS.format(
            quarter=f"CAST({quarter} AS INTEGER)" if is_sqlite else f"floor({quarter})"
        )
    )
    op.create_table(
        "output_parts",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column(
            "job_id", sa.Text, sa.ForeignKey("outputs.job_id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("start", sa.Integer, nullable=False),
        sa.Column("stop", sa.Integer, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("layout", sa.JSON(none_as_null=True)),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("lease_until", sa.Double),
        sqlite_autoincrement=True,
    )
