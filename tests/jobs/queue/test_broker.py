"""Redis as people really run it. Each worker here hears only from Celery, unless the test says otherwise."""

import subprocess

import pytest
import redis

from tests.support.servers import free_ports, until
from tests.support.site import sampled_rows

ONLY_CELERY = {"never_polls": True, "deaf": True}


def use_broker(site, url):
    site.environment["BATCHLINE_BROKER_URL"] = url
    site.backend.settings.broker_url = url


def assert_celery_wakes(site, model):
    site.await_idle()
    site.finish(site.submit(sampled_rows(model, 1)), timeout=60)


def test_wake_ups_do_not_pile_up(service, fake_model):
    for _ in range(10):
        service.submit(sampled_rows(fake_model(), 1))
    assert service.servers.redis_client().llen("batchline.default") == 1


def test_our_setting_beats_celerys_variable(service, fake_model, monkeypatch):
    elsewhere = f"redis://127.0.0.1:{service.servers.redis_port}/5"
    service.fake_worker(faults=ONLY_CELERY, env={"CELERY_BROKER_URL": elsewhere})
    assert_celery_wakes(service, fake_model())


@pytest.mark.long
def test_a_worker_polls_during_a_failover_and_then_listens_again(service, fake_model):
    polling = service.fake_worker("--queue", "polled", faults={"deaf": True})
    listening = service.fake_worker(faults=ONLY_CELERY)
    client = service.servers.redis_client()
    until(lambda: client.info("clients")["blocked_clients"] == 2)
    client.replicaof("127.0.0.1", service.servers.unused_port)
    try:
        service.finish(service.submit(sampled_rows(fake_model(), 1), queue="polled"), timeout=30)
        until(lambda: "read-only replica" in listening.output())
    finally:
        client.replicaof("NO", "ONE")
    assert_celery_wakes(service, fake_model())
    service.stop(polling)
    service.stop(listening)


@pytest.fixture
def certificate(tmp_path):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", tmp_path / "key.pem", "-out", tmp_path / "cert.pem"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files],
        check=True,
        capture_output=True,
    )
    return tmp_path / "cert.pem"


def test_tls_is_verified_unless_the_url_says_otherwise(service, fake_model, certificate, caplog):
    [port] = free_ports(1)
    flags = ["--port", 0, "--tls-port", port, "--tls-auth-clients", "no", "--tls-cert-file", certificate]
    flags += ["--tls-key-file", certificate.with_name("key.pem")]
    with service.servers.another_redis(port, *flags):
        for url, trusted in {
            f"rediss://127.0.0.1:{port}/0": False,
            f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}": False,  # it names only the address
            f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=none": True,
            f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}": True,
        }.items():
            use_broker(service, url)
            caplog.clear()
            service.submit(sampled_rows(fake_model(), 1), queue="unserved")
            assert ("certificate verify failed" not in caplog.text) == trusted, url
            assert ("no worker could be woken" not in caplog.text) == trusted, url
        service.fake_worker(faults=ONLY_CELERY)
        assert_celery_wakes(service, fake_model())


def test_sentinel_finds_the_master_that_the_url_names(service, fake_model):
    [port] = free_ports(1)
    (config := service.folder / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {service.servers.redis_port} 1\n"
    )
    with service.servers.another_redis(port, config, "--sentinel", "--port", port):
        use_broker(service, f"sentinel://127.0.0.1:{port}/0")
        nameless = service.fake_worker("--queue", "other")
        until(lambda: "needs its master's name" in nameless.output())
        service.stop(nameless)
        use_broker(service, f"sentinel://127.0.0.1:{port}/0;sentinel://127.0.0.1:{port}/0?master_name=main")
        service.fake_worker(faults=ONLY_CELERY)
        assert_celery_wakes(service, fake_model())


def test_cluster_mode_is_named_and_the_worker_goes_on(service, fake_model):
    [port] = free_ports(1)
    with service.servers.another_redis(port, "--port", port, "--cluster-enabled", "yes"):
        redis.Redis("127.0.0.1", port).execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        use_broker(service, f"redis://127.0.0.1:{port}/0")
        worker = service.fake_worker()
        until(lambda: "cluster mode" in worker.output())
        service.finish(service.submit(sampled_rows(fake_model(), 1)), timeout=30)
        service.stop(worker)
