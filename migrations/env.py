"""Run by Alembic, inside the transaction that `Database.upgrade` holds."""

from alembic import context

given = context.config.attributes
context.configure(connection=given["connection"], version_table=given["version_table"], render_as_batch=True)
context.run_migrations()
