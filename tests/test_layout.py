"""The rules of the layout, and that the package works outside the checkout."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from tests.support.site import read_rows, sampled_rows, write_rows

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "cli": {"server", "workers", "jobs", "storage", "engine.options"},
    "server": {"jobs", "storage", "engine.requests"},
    "workers": {"jobs", "storage", "engine", "models"},
    "jobs": {"storage", "engine.requests", "engine.codec"},
    "engine": {"models"},
    "models": set(),
    "storage": set(),
    "migrations": set(),
}
SOURCES = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]


# Within jobs/, each of these imports only from those before it.
JOBS_ORDER = ["protocol", "webhooks", "queue", "sources", "results", "labelling", "outputs", "phases"]
JOBS_ORDER += ["measuring", "schedules", "watching", "api"]


def module_of(path):
    return tuple(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__")


MODULES = {module_of(path): path for path in SOURCES}


def imports_in(text, package):
    """Each module of ours that some code imports, relatively or not, and at the top or not."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names = [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = ("batchline", *package[: len(package) + 1 - node.level]) if node.level else ()
            names = [
                (*start, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names
            ]
        else:
            continue
        for top, *name in names:
            if top == "batchline":
                yield tuple(name) if tuple(name) in MODULES else tuple(name[:-1])


@cache
def imports():
    """By module, those that it imports."""
    return {
        module: set(imports_in(path.read_text(), path.relative_to(ROOT).parts[:-1])) - {module}
        for module, path in MODULES.items()
    }


@pytest.mark.quick
def test_every_way_to_spell_an_import_is_seen():
    spellings = [
        "import batchline.cli.main",
        "from batchline.cli import main",
        "from batchline.cli.main import say",
    ]
    for text in (*spellings, "def later():\n    from ...cli import main"):
        assert list(imports_in(text, ("jobs", "queue"))) == [("cli", "main")]


@pytest.mark.quick
def test_imports_run_one_way():
    for source, modules in imports().items():
        allowed = MAY_IMPORT[source[0]] | {source[0]}
        if source == ("jobs", "client"):  # which stands above the rest
            allowed.add("workers")
        for module in modules:
            assert {module[0], ".".join(module[:2])} & allowed, f"{source} imports {module}"


@pytest.mark.quick
def test_imports_run_one_way_within_jobs():
    assert {path.parent.name for path in (ROOT / "jobs").glob("*/__init__.py")} == set(JOBS_ORDER)
    place = {("jobs", name): number for number, name in enumerate(JOBS_ORDER)}
    for source, modules in imports().items():
        for module in modules:
            if source[:2] in place and module[:2] in place:
                assert place[module[:2]] <= place[source[:2]], f"{source} imports {module}"


@pytest.mark.quick
def test_no_imports_run_in_a_circle():
    graphlib.TopologicalSorter(imports()).prepare()


@pytest.mark.quick
def test_folders_and_dataclasses_stay_small():
    assert [folder for folder, count in Counter(path.parent for path in SOURCES).items() if count > 14] == []
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and "dataclass" in "".join(
                map(ast.unparse, node.decorator_list)
            ):
                assert sum(isinstance(line, ast.AnnAssign) for line in node.body) <= 20, (
                    f"{path}: {node.name}"
                )


@pytest.mark.quick
@pytest.mark.parametrize("folder", ["engine/scheduling", "jobs/queue"])
def test_the_scheduler_and_the_queue_know_no_feature(folder):
    features = r"(?i)label|cascade|calibrat|vendor|openai|anthropic|gemini|bedrock|mistral"
    assert [path for path in (ROOT / folder).rglob("*.py") if re.search(features, path.read_text())] == []


@pytest.mark.quick
def test_the_docs_name_only_files_that_exist():
    named = re.findall(r"`([\w/]+/\w+\.py)`", "".join(path.read_text() for path in ROOT.glob("docs/*.md")))
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists()] == []


def imported_by(code, **options):
    script = f"import atexit, sys\natexit.register(lambda: print(*sys.modules))\n{code}"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True, **options
    )
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.quick
def test_commands_and_workers_do_not_import_torch(embedded):
    job = embedded.submit([{"prompt": "a", "model": "m"}])
    for arguments in (["--help"], ["status", job], ["results", job]):
        modules = imported_by(
            f"from batchline.cli.main import main; main({arguments})", env=embedded.environment
        )
        assert "batchline.workers.worker" in modules or arguments != ["--help"]
        assert "batchline.cli.commands.jobs" in modules
        assert not {"torch", "transformers", "numba"} & modules


def test_engine_needs_no_service_library():
    blocked = "sys.modules.update(dict.fromkeys(['celery', 'redis', 'sqlalchemy', 'boto3', 'pydantic', 'llguidance']))"
    assert "torch" not in imported_by("import batchline.engine.scheduling.scheduler")
    # The GPU's tests and benchmark need not even what the CPU's kernels do.
    gpu = "import batchline.workers.rank.main, batchline.models.kernels.cuda.kernels"
    gpu += ", tests.support.ranks, benchmarks.gpu_peers"
    bare = "sys.modules.update(dict.fromkeys(['numba', 'psutil', 'pyarrow']))\nsys.path.append('')"
    assert {"torch", "triton", "batchline.workers.group.group"} <= imported_by(
        f"{blocked}\n{bare}\n{gpu}", cwd=ROOT
    )


@pytest.mark.quick
def test_package_list_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(("batchline", *path.parent.relative_to(ROOT).parts)) for path in SOURCES}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_package_runs_a_job_outside_the_checkout(tmp_path, tiny, source):
    def run(*command, **options):
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, **{"cwd": tmp_path} | options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", copy)
        [package] = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "copy"],
        ):
            run("git", *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    # The new environment borrows this one's dependencies, but not its editable batchline.
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    run(sys.executable, "-m", "pip", "--python", "fresh/bin/python", "install", "--no-deps", package)
    [packages] = (tmp_path / "fresh").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(copy)

    (tmp_path / "json.py").write_text("raise SystemExit('the working directory was imported from')")
    assert run("fresh/bin/python", "-P", "-c", "import batchline.jobs as j; print(j.__file__)").startswith(
        str(packages)
    )
    path = write_rows(tmp_path / "in.jsonl", sampled_rows(tiny(), 3))
    output = run(
        "fresh/bin/batchline", "run", path, env=os.environ | {"BATCHLINE_HOME": str(tmp_path / "home")}
    )
    assert [row["result"]["usage"]["completion_tokens"] for row in read_rows(output)] == [12] * 3
