"""Only the hosts in the list are called. Nothing here opens a connection."""

import pytest

from batchline.jobs import Refused
from batchline.jobs.protocol.webhook_signing import signed_headers
from batchline.jobs.protocol.webhook_urls import WebhookUrl, allowed_url
from batchline.jobs.settings import load_settings

pytestmark = pytest.mark.quick

HOSTS = ["hooks.example", "ci.example:8443", "[::1]:9000"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("HTTPS://Hooks.EXAMPLE/Path?a=B#part", WebhookUrl("https", "hooks.example", 443, "/Path?a=B")),
        ("http://hooks.example:80?a", WebhookUrl("http", "hooks.example", 80, "/?a")),
        ("https://ci.example:8443", WebhookUrl("https", "ci.example", 8443, "/")),
        ("http://[::1]:9000/a@b", WebhookUrl("http", "[::1]", 9000, "/a@b")),
    ],
)
def test_a_listed_host_is_allowed_in_any_case(url, expected):
    assert allowed_url(url, HOSTS) == expected


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example/TOKEN",
        "https://hooks.example.other.example/TOKEN",
        "https://sub.hooks.example/TOKEN",
        "https://hooks.example@other.example/TOKEN",
        "https://user:TOKEN@hooks.example/",
        "https://other.example\\@hooks.example/TOKEN",
        "https://other.example#@hooks.example/TOKEN",
        "https://other.example?hooks.example/TOKEN",
        "https://hooks.example:8443/TOKEN",
        "http://hooks.example:443/TOKEN",
        "https://hooks.example:0/TOKEN",
        "https://hooks.example:65979/TOKEN",
        "https://ci.example/TOKEN",
        "https://hoo\u212as.example/TOKEN",  # the Kelvin sign, whose lower case is k
        "https://hooks.example/TOKEN\r\nHost: other.example",
        "https://hooks.example/TOKEN\n",
        "ftp://hooks.example/TOKEN",
        "hooks.example/TOKEN",
        "",
    ],
)
def test_any_other_url_is_refused_without_being_quoted(url):
    with pytest.raises(Refused) as refusal:
        allowed_url(url, HOSTS)
    assert "token" not in str(refusal.value).lower().replace("a token can go", "")


def test_settings_are_checked_as_they_load_and_never_show_the_secret(monkeypatch):
    monkeypatch.setenv("BATCHLINE_WEBHOOK_HOSTS", "Hooks.Example, ci.example:8443,[::1]:9000")
    settings = load_settings(webhook_secret="whsec_c2VjcmV0")
    assert settings.webhook_hosts == HOSTS
    assert "c2VjcmV0" not in repr(settings)
    for entry in ("https://hooks.example", "*.example", "hooks.example:99999"):
        with pytest.raises(Refused, match="webhook_hosts: each should be a host"):
            load_settings(webhook_hosts=[entry])
    for secret in ("whsec_", "whsec_not base64"):
        with pytest.raises(
            Refused, match=r"webhook_secret: should be whsec_ and then random bytes in base64$"
        ):
            load_settings(webhook_secret=secret)


def test_the_signature_is_that_of_the_standards_own_example():
    secret, event_id = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek"
    headers = signed_headers(secret, event_id, 1614265330, b'{"test": 2432232314}')
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
