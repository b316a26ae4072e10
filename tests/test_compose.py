"""The compose file, with its commands and settings run natively: only hosts, ports and paths are changed."""

import http.client
import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from batchline.jobs.settings import Settings
from tests.support.servers import Server, free_ports, program, until
from tests.support.site import Site, read_rows, sampled_rows

ROOT = Path(__file__).parent.parent
KEY = "a-key-for-this-test"


@pytest.fixture(scope="module")
def services():
    command = [program("docker-compose"), "--profile", "gpu", "config", "--format", "json"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"BATCHLINE_API_KEY": KEY})
    return json.loads(printed)["services"]


@pytest.mark.quick
def test_the_image_has_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(r"'/src\[(.*?)\]'", (ROOT / "Dockerfile").read_text())[1]
    assert set(installed.split(",")) == set(extras) - {"dev"}


def test_every_setting_exists_and_only_the_server_has_the_key(services):
    """A variable that names no setting would be ignored without a word."""
    given = {name: service.get("environment", {}) for name, service in services.items()}
    ours = {
        variable
        for variables in given.values()
        for variable in variables
        if variable.startswith("BATCHLINE_")
    }
    assert ours <= {f"BATCHLINE_{name.upper()}" for name in Settings.model_fields}
    assert [name for name, variables in given.items() if KEY in variables.values()] == ["serve"]
    assert given["serve"] == given["worker"] | {"BATCHLINE_API_KEY": KEY}


def test_ports_are_on_loopback_and_every_service_is_checked(services):
    published = {
        (port["host_ip"], port["target"])
        for service in services.values()
        for port in service.get("ports", [])
    }
    assert published == {("127.0.0.1", port) for port in (5432, 6379, 8000, 8333)}
    assert "--host 0.0.0.0 --port 8000" in " ".join(
        services["serve"]["command"]
    )  # or no port could be forwarded
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    assert [name for name, service in services.items() if service.get("profiles")] == ["gpu-worker"]
    assert [name for name, service in services.items() if "build" in service] == ["migrate"]
    assert int(services["gpu-worker"]["shm_size"]) >= 1 << 30


def test_its_commands_and_settings_run_a_job(services, servers, tmp_path, tiny):
    redis, s3, serve, master, volume, filer = free_ports(6)
    ports = {"5432": servers.postgres_port, "6379": redis, "8333": s3, "8000": serve}

    def native(text):
        text = re.sub(r"\b(postgres|redis|s3)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text).replace(
            "=/data", f"={tmp_path}"
        )
        return re.sub("|".join(ports), lambda match: str(ports[match[0]]), text)

    def command(name):
        return [native(word) for word in services[name]["command"]]

    def environment(name):
        return {key: native(value) for key, value in services[name]["environment"].items()}

    def check_health(name):
        tool, *arguments = map(native, services[name]["healthcheck"]["test"][1:])
        beside = {
            "pg_isready": program("postgres"),
            "redis-cli": program("redis-server"),
            "python": Path(sys.executable),
        }
        tool = beside[tool].with_name(tool) if tool in beside else tool
        subprocess.run(
            [tool, *arguments],
            env=os.environ | environment("worker") | {"no_proxy": "127.0.0.1"},
            check=True,
            capture_output=True,
        )

    def get(path, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", serve)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    with ExitStack() as stack:
        servers.restore()
        servers.sql(f"CREATE DATABASE {environment('postgres')['POSTGRES_DB']}")
        check_health("postgres")
        own_ports = [f"-master.port={master}", f"-volume.port={volume}", f"-filer.port={filer}"]
        started = {
            "redis": [program("redis-server"), *command("redis")[1:], "--bind", "127.0.0.1"],
            "s3": [program("weed"), *command("s3"), *own_ports],
        }
        for name, line in started.items():
            server = Server(
                line,
                lambda name=name: check_health(name),
                tmp_path / f"{name}.log",
                cwd=tmp_path,
                env=os.environ | environment("s3"),
            )
            stack.callback(server.stop)
            server.start()
        site = stack.enter_context(Site(tmp_path))
        settings = environment("worker")
        site.cli(*command("migrate"), env=environment("migrate"))
        with pytest.raises(subprocess.CalledProcessError):
            check_health("worker")
        site.start(*command("worker"), env=settings)
        job = site.cli("submit", site.file(sampled_rows(tiny(), 5)), "--wait", env=settings).stdout.strip()
        assert len(read_rows(site.cli("results", job, env=settings).stdout)) == 5
        check_health("worker")
        assert (
            "cannot use s3://"
            in site.cli("results", job, env=settings | {"AWS_SECRET_ACCESS_KEY": "wrong"}, code=1).stderr
        )

        with pytest.raises(subprocess.CalledProcessError):
            check_health("serve")
        server = site.start(*command("serve"), env=environment("serve"))
        until(lambda: "serving on" in server.output() or server.poll() is not None)
        check_health("serve")
        assert get("/api/jobs")[0] == 401
        assert job in get("/api/jobs", Authorization=f"Bearer {KEY}")[1]
