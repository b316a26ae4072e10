"""Name jobs, count repeated and skipped rows, and keep what samples and cascades need."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def _job_id() -> sa.Column[str]:
    return sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    for counter in ("repeated", "skipped"):
        for table in ("jobs", "parts"):
            op.add_column(table, sa.Column(counter, sa.BigInteger, nullable=False, server_default="0"))
        op.execute(f"INSERT INTO totals VALUES ('{counter}', 0)")
    for column in ("given_name", "sample_of", "answers_from"):
        op.add_column("jobs", sa.Column(column, sa.Text))
    op.create_index("ix_jobs_given_name", "jobs", ["given_name"])
    op.create_index("ix_jobs_sample_of", "jobs", ["sample_of"])
    op.create_table("repeats", _job_id(), sa.Column("prompt_hash", sa.BigInteger, primary_key=True))
    op.create_table(
        "cascades",
        _job_id(),
        sa.Column("decision", sa.JSON(none_as_null=True)),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("lease_until", sa.Double),
    )
