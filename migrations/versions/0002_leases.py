"""Give outputs, ticks, batches and formations the three lease columns that shards have."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Only columns are added and renamed. SQLite would have to rebuild a table for anything more.
    op.drop_index("ix_batches_held_until", "batches")
    op.execute("ALTER TABLE batches RENAME COLUMN held_until TO lease_until")
    op.execute("ALTER TABLE formations RENAME COLUMN epoch TO attempt")
    for table in ("batches", "formations"):
        op.add_column(table, sa.Column("owner", sa.Text))
    for table in ("outputs", "ticks", "formations"):
        op.add_column(table, sa.Column("lease_until", sa.Double))
    for table in ("outputs", "ticks", "batches"):
        op.add_column(table, sa.Column("attempt", sa.Integer, nullable=False, server_default="0"))
        op.execute(f"UPDATE {table} SET owner = NULL, lease_until = NULL")
