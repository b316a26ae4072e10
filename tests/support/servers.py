"""Real Postgres, Redis and SeaweedFS on loopback, which tests may stop, freeze and start again."""

import fcntl
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import psycopg
import redis
from botocore.config import Config

PACKAGES = {
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "llama-server": "llama.cpp=*=cpu*",
    # As 4.12 to 4.20 start, a race between the filer's two connections to the master can leave the server spinning on
    # a whole core. docker-compose.yml has a later version than this, since what users have stored must keep opening.
    "weed": "seaweedfs=4.09",
    "docker-compose": "docker-compose",
}
KEYS = {
    "AWS_ACCESS_KEY_ID": "batchline",
    "AWS_SECRET_ACCESS_KEY": "not-a-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Postgres will not run as root, and `nobody` cannot read root's home, so nothing is installed there.
AS_POSTGRES = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
INSTALLED = Path(tempfile.gettempdir()) / f"batchline-servers-{os.geteuid()}"


def program(name):
    """From PATH, or else installed from conda-forge."""
    if found := shutil.which(name):
        return Path(found).resolve() if name == "postgres" else Path(found)
    INSTALLED.mkdir(mode=0o755, exist_ok=True)
    assert INSTALLED.stat().st_uid == os.geteuid(), f"{INSTALLED} belongs to someone else"
    prefix = INSTALLED / re.sub(r"[^\w.]+", "-", PACKAGES[name]).strip("-")
    with (INSTALLED / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / name).exists():
            installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            assert installer, f"{name} is not on PATH. Install it, or install micromamba, which can fetch it."
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ["--override-channels", "-c", "conda-forge"]
            subprocess.run(
                [installer, "create", "-y", "-q", "-p", prefix, *channel, PACKAGES[name]], check=True
            )
    return prefix / "bin" / name


def pgbouncer_command():
    """From PATH, or else unpacked from Debian's package, since conda-forge has none. Nothing is installed."""
    if found := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"):
        return [found]
    assert shutil.which("apt-get"), "pgbouncer is not on PATH. Install it."
    prefix = INSTALLED / "pgbouncer"
    if not (prefix / "usr/sbin/pgbouncer").exists():
        prefix.mkdir(parents=True, exist_ok=True)
        depends = subprocess.check_output(["apt-cache", "depends", "pgbouncer"], text=True)
        libraries = re.findall(r"Depends: (lib\S+)", depends)
        missing = [
            name for name in libraries if subprocess.run(["dpkg", "-s", name], capture_output=True).returncode
        ]
        subprocess.run(["apt-get", "download", *missing, "pgbouncer"], cwd=prefix, check=True)
        for package in sorted(prefix.glob("*.deb")):
            subprocess.run(["dpkg", "-x", package, prefix], check=True)
    libraries = ":".join({str(path.parent) for path in prefix.rglob("*.so.*")})
    return ["env", f"LD_LIBRARY_PATH={libraries}", prefix / "usr/sbin/pgbouncer"]


def free_ports(count):
    """Below the range that outgoing connections use, and free at +10000 too, which SeaweedFS also opens."""
    ports = set()
    while len(ports) < count:
        port = 12_000 + secrets.randbelow(9_000)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 10_000)),
        ):
            ports.add(port)
    return list(ports)


def until(condition, seconds=120, what="the condition"):
    """Poll for a state that lasts, and return it. The looks grow rarer, since each slows what it waits for."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"{what} did not come true in {seconds} s"
        time.sleep(min(0.03 + waited / 10, 0.3))
    return result


class Server:
    """One server's process, which a test may stop or freeze. After `start` it answers its probe."""

    def __init__(self, command, probe, log, halt=signal.SIGKILL, **options):
        self._command = list(map(str, command))
        self._probe = probe
        self.log = log
        self._halt = halt
        self._options = options
        self.process = None
        self._is_serving = False

    def start(self):
        if self._is_serving and self.process.poll() is None:
            return
        if not self.process:
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        self.process.send_signal(signal.SIGCONT)
        until(self._is_ready, 90, f"{self._command[0]} being ready")
        self._is_serving = True

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return self.answers()

    def answers(self):
        with suppress(Exception):  # each client has its own way to say "not yet"
            self._probe()
            return True

    def freeze(self):
        self._is_serving = False
        self.process.send_signal(signal.SIGSTOP)

    def stop(self):
        self._is_serving = False
        if self.process:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(self._halt)
            self.process.wait(60)
        self.process = None


class Servers:
    """Postgres, Redis and SeaweedFS on loopback, with their data in one temporary folder."""

    def __init__(self, fsync=True):
        """Without fsync, Postgres still survives being killed, and recovers without syncing every test's database."""
        self._folder = folder = Path(tempfile.mkdtemp(prefix="batchline-test-"))
        folder.chmod(0o755)
        self.postgres_port, self.redis_port, self.s3_port, self.unused_port, master, volume, filer = (
            free_ports(7)
        )
        self.endpoint = f"http://127.0.0.1:{self.s3_port}"
        self._session = boto3.Session(  # one, since each parses S3's description anew
            KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1"
        )

        postgres, data = program("postgres"), folder / "postgres"
        data.mkdir()
        if AS_POSTGRES:
            shutil.chown(data, "nobody")
        initdb = [
            postgres.with_name("initdb"),
            "-D",
            data,
            "-U",
            "batchline",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **AS_POSTGRES)
        command = [
            postgres,
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            self.postgres_port,
            "-k",
            "",
            "-N",
            200,
        ]
        command += ["-c", f"fsync={'on' if fsync else 'off'}", "-c", "log_line_prefix=%d "]
        self.postgres = Server(
            command, lambda: self.sql("SELECT 1"), folder / "postgres.log", signal.SIGQUIT, **AS_POSTGRES
        )

        command = [
            program("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            self.redis_port,
            "--save",
            "",
            "--dir",
            folder,
        ]
        self.redis = Server(command, lambda: self.redis_client().ping(), folder / "redis.log")

        keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "batchline", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "s3").mkdir()
        command = [
            program("weed"),
            "server",
            f"-dir={folder / 's3'}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]
        command += [
            "-master.peers=none",
            "-master.electionTimeout=500ms",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=100",
            "-volume.preStopSeconds=0",
        ]
        command += [
            "-filer",
            "-s3",
            f"-s3.config={folder / 'keys.json'}",
            "-s3.port.iceberg=0",
            "-s3.iam=false",
        ]
        command += [
            f"-master.port={master}",
            f"-volume.port={volume}",
            f"-filer.port={filer}",
            f"-s3.port={self.s3_port}",
        ]
        self.s3 = Server(command, self._probe_s3, folder / "s3.log", cwd=folder)

    def __enter__(self):
        try:
            self.restore()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in (self.postgres, self.redis, self.s3):
            server.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def restore(self):
        """Start whichever a test has stopped or frozen."""
        for server in (self.postgres, self.redis, self.s3):
            server.start()

    @contextmanager
    def _running(self, command, port, **options):
        server = Server(
            command,
            lambda: socket.create_connection(("127.0.0.1", port)).close(),
            self._folder / f"{port}.log",
            **options,
        )
        try:
            server.start()
            yield
        finally:
            server.stop()

    def another_redis(self, port, *flags):
        return self._running(
            [program("redis-server"), *flags, "--bind", "127.0.0.1", "--dir", self._folder], port
        )

    @contextmanager
    def pgbouncer(self):
        """In transaction mode, with one server connection for each database. Gives its port."""
        [port] = free_ports(1)
        (users := self._folder / "users.txt").write_text('"batchline" ""\n')
        (config := self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with self._running([*pgbouncer_command(), config], port, **AS_POSTGRES):
            yield port

    def database_url(self, name):
        return f"postgresql://batchline:hunter2@127.0.0.1:{self.postgres_port}/{name}"

    def sql(self, statement):
        with psycopg.connect(self.database_url("postgres"), autocommit=True, connect_timeout=3) as connection:
            connection.execute(statement)

    def redis_client(self):
        return redis.Redis("127.0.0.1", self.redis_port, socket_timeout=3)

    def s3_client(self):
        return self._session.client(
            "s3", endpoint_url=self.endpoint, config=Config(retries={"max_attempts": 0}, read_timeout=20)
        )

    def _probe_s3(self):
        client = self.s3_client()
        if not any(bucket["Name"] == "tests" for bucket in client.list_buckets().get("Buckets", [])):
            client.create_bucket(Bucket="tests")
        client.put_object(Bucket="tests", Key="probe", Body=b"x" * 5000)
        client.get_object(Bucket="tests", Key="probe")["Body"].read()
