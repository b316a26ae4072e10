"""Record when each part was saved, from which a job's rate over time is read."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("parts", sa.Column("saved_at", sa.Double))
