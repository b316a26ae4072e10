"""A command waits only for the libraries that it uses."""

import subprocess
import sys

import pytest

from tests.support.site import FAKE, read_rows, sampled_rows

pytestmark = pytest.mark.quick

SLOW_TO_IMPORT = {
    "alembic",
    "boto3",
    "celery",
    "fastapi",
    "jinja2",
    "prometheus_client",
    "psycopg",
    "pyarrow",
}
RUN = """
import atexit, pathlib, sys
atexit.register(lambda: pathlib.Path("modules").write_text(" ".join(sys.modules)))
from batchline.cli.main import main
main()
"""


def imported_by_run(site, rows, *flags):
    command = [sys.executable, "-P", "-c", RUN, "run", site.file(rows), "--device", "cpu", *flags]
    printed = subprocess.check_output(
        command, env=site.environment_with(FAKE, {}), cwd=site.folder, text=True
    )
    assert ["result" in line for line in read_rows(printed)] == [True] * len(rows)
    return SLOW_TO_IMPORT & set((site.folder / "modules").read_text().split())


def test_run_imports_no_slow_library_that_its_job_does_not_need(embedded, fake_model):
    assert imported_by_run(embedded, sampled_rows(fake_model(), 2)) == set()
    templated = imported_by_run(
        embedded, [{"text": "a"}], "--template", "{{ text }}", "--model", fake_model()
    )
    assert templated == {"jinja2"}
