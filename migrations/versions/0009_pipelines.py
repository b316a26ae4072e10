"""Let phases have names and tables, and be planned a little at a time."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("phases", sa.Column("name", sa.Text))
    op.add_column("phases", sa.Column("news", sa.BigInteger, nullable=False, server_default="1"))
    op.add_column("phases", sa.Column("seen", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("phases", sa.Column("failures", sa.Integer, nullable=False, server_default="0"))
    op.add_column("phases", sa.Column("table_rows", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("phases", sa.Column("table_schema", sa.LargeBinary))
    op.add_column("job_models", sa.Column("revision", sa.Text))
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "pieces",
        sa.Column("phase_id", serial, sa.ForeignKey("phases.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("rows", sa.Integer, nullable=False),
    )
