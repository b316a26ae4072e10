"""Keep what is typed into the page's form, and the files of the jobs that it makes."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "drafts",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("content", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("outcome", sa.JSON(none_as_null=True)),
        sa.Column("saved_at", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "job_forms",
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("draft_id", sa.Text, nullable=False, index=True),
        sa.Column("fields", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("warnings", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("input_id", sa.Text, sa.ForeignKey("uploads.id"), nullable=False, index=True),
        sa.Column("examples_id", sa.Text, sa.ForeignKey("uploads.id"), index=True),
    )
