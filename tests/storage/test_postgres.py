"""Postgres as people really run it."""

import secrets
import time

import psycopg
import pytest

from batchline.jobs import BatchlineError, Client
from tests.support.answering import Answerer
from tests.support.servers import until
from tests.support.site import sampled_rows


def ask(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(statement).fetchall()


def asked_by_idle_worker(site, seconds=6):
    """Transactions a second, as the server's log shows them."""
    name = site.backend.settings.database_url.rpartition("/")[2]
    log = site.servers.postgres.log
    site.await_idle()
    time.sleep(1)
    start = log.stat().st_size
    time.sleep(seconds)
    lines = log.read_bytes()[start:].decode().splitlines()
    statements = [line for line in lines if line.startswith(f"{name} LOG")]
    assert statements
    inside_writes = 3 * sum("BEGIN" in line for line in statements)
    return (len(statements) - inside_writes) / seconds


@pytest.fixture
def logged(service):
    service.servers.sql(
        f"ALTER DATABASE {service.backend.settings.database_url.rpartition('/')[2]} SET log_statement = 'all'"
    )
    service.environment["BATCHLINE_LEASE_SECONDS"] = "30"
    del service.environment["BATCHLINE_BROKER_URL"]
    service.backend.settings.broker_url = None
    return service


def test_an_idle_worker_hardly_asks_and_is_woken_by_notify(logged, fake_model):
    logged.fake_worker()
    assert asked_by_idle_worker(logged) <= 2
    logged.fake_worker("--queue", "quiet", faults={"never_polls": True})
    logged.await_idle(2)
    for _ in range(2):
        until(
            lambda: (
                len(
                    ask(
                        logged.backend.settings.database_url,
                        "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'",
                    )
                )
                == 2
            )
        )
        logged.finish(logged.submit(sampled_rows(fake_model(), 1), queue="quiet"), timeout=30)
        logged.servers.postgres.stop()
        logged.servers.postgres.start()


def test_an_idle_worker_on_sqlite_is_woken_without_asking(embedded, fake_model):
    embedded.fake_worker(faults={"never_polls": True})
    for _ in range(2):
        embedded.await_idle()
        embedded.finish(embedded.submit(sampled_rows(fake_model(), 1)), timeout=30)


def test_pgbouncer_in_transaction_mode_meets_no_error_and_keeps_nothing_of_ours(logged, fake_model):
    start = logged.servers.postgres.log.stat().st_size
    with logged.servers.pgbouncer() as port:
        url = logged.backend.settings.database_url.replace(f":{logged.servers.postgres_port}/", f":{port}/")
        logged.environment["BATCHLINE_DATABASE_URL"] = url
        logged.cli("db", "upgrade")
        worker = logged.fake_worker()
        assert asked_by_idle_worker(logged) <= 2
        for _ in range(3):
            logged.cli("submit", logged.file(sampled_rows(fake_model(), 400)), "--wait")
        # The pool has one server connection, so this is the one that all of ours went through.
        assert ask(url, "SHOW idle_in_transaction_session_timeout") == [("0",)]
        assert ask(url, "SELECT * FROM pg_listening_channels()") == []
        assert ask(url, "SELECT name FROM pg_prepared_statements") == []
        logged.stop(worker)
    assert "WARNING" not in worker.output()
    assert b"ERROR" not in logged.servers.postgres.log.read_bytes()[start:]


@pytest.mark.parametrize("kind", ["shared", "SQL_ASCII", "several hosts"])
def test_a_job_runs_on_each_kind_of_database(servers, tmp_path, kind):
    servers.restore()
    name = f"other_{secrets.token_hex(4)}"
    servers.sql(
        f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{kind if kind == 'SQL_ASCII' else 'UTF8'}'"
    )
    direct = url = servers.database_url(name)
    if kind == "shared":
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE alembic_version AS SELECT 'ae1027a6acf' AS version_num")
    if kind == "several hosts":  # the first is a port of ours on which no Postgres listens
        url = url.replace("@", f"@127.0.0.1:{servers.unused_port},") + "?target_session_attrs=read-write"
    client = Client(home=tmp_path, database_url=url)
    client.upgrade()
    (path := tmp_path / "größe.jsonl").write_text('{"prompt": "ü", "model": "m/ü"}')
    job = client.submit(path)
    Answerer(client._backend).drain()
    assert [row["result"]["choices"][0]["text"] for row in client.results(job)] == ["Ü"]
    if kind == "shared":
        assert ask(direct, "SELECT * FROM alembic_version") == [("ae1027a6acf",)]
    client._backend.database.close()


def test_another_programs_table_of_the_same_name_is_named_and_a_schema_helps(servers, tmp_path):
    servers.restore()
    servers.sql(f"CREATE DATABASE {(name := f'other_{secrets.token_hex(4)}')}")
    url = servers.database_url(name)
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE events (id int); CREATE SCHEMA batchline")
    with pytest.raises(BatchlineError, match="another program's table 'events'"):
        Client(home=tmp_path, database_url=url).upgrade()
    client = Client(home=tmp_path, database_url=f"{url}?options=-csearch_path%3Dbatchline")
    client.upgrade()
    assert client.list() == []
    client._backend.database.close()
