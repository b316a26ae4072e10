"""Give jobs, schedules and batches a URL to notify, and keep the webhooks that are to be sent to it."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for table in ("jobs", "schedules", "batches"):
        op.add_column(table, sa.Column("notify", sa.Text))
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "webhooks",
        sa.Column("id", serial, primary_key=True),
        sa.Column("event_id", sa.Text, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("data", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="SET NULL")),
        sa.Column("tick_id", serial, sa.ForeignKey("ticks.id", ondelete="SET NULL")),
        sa.Column("url", sa.Text),
        sa.Column("receiver", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("error", sa.JSON(none_as_null=True)),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("lease_until", sa.Double),
        sa.Column("not_before", sa.Double, nullable=False),
        sa.CheckConstraint("state IN ('due', 'sent', 'failed')", name="known_webhook_state"),
        sa.CheckConstraint("(url IS NOT NULL) = (state = 'due')", name="url_kept_while_due"),
        sqlite_autoincrement=True,
    )
    for column in ("job_id", "tick_id", "state"):
        op.create_index(f"ix_webhooks_{column}", "webhooks", [column])
