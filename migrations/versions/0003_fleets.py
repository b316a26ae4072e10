"""Let workers decline work, jobs take turns, and `run` keep its job. Index what grew with the queue."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "declines",
        sa.Column(
            "job_model_id",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
            sa.ForeignKey("job_models.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("shard_id", sa.BigInteger, primary_key=True),
        sa.Column("worker_id", sa.Text, primary_key=True),
        sa.Column("reason", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("blames", sa.Text, nullable=False),
        sa.Column("until", sa.Double, nullable=False),
        sa.Column("stranded_since", sa.Double),
    )
    op.add_column("jobs", sa.Column("run_key", sa.Text))
    op.add_column("jobs", sa.Column("turn_at", sa.Double, nullable=False, server_default="0"))
    op.execute("UPDATE jobs SET turn_at = created_at WHERE ended_at IS NULL")
    op.create_index("ix_jobs_run_key", "jobs", ["run_key"], unique=True)
    active = sa.text("ended_at IS NULL")
    in_turn = ["queue", sa.text("priority DESC"), "turn_at"]
    op.create_index("ix_jobs_turn", "jobs", in_turn, postgresql_where=active, sqlite_where=active)
    op.drop_index("ix_shards_job_id", "shards")
    op.create_index("ix_shards_window", "shards", ["job_id", "window"])
    op.execute("INSERT INTO totals SELECT 'failed_jobs', COUNT(*) FROM jobs WHERE status = 'failed'")
    op.execute("INSERT INTO totals SELECT 'failed_ticks', COUNT(*) FROM ticks WHERE outcome = 'failed'")
    op.execute("INSERT INTO totals VALUES ('chore_errors', 0)")
