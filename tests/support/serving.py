"""A real `batchline serve`, and clients for it."""

import http.client
import json
import re

import openai

from .servers import until


class Api:
    def __init__(self, site, *flags, key=None, port=0, **options):
        self.site, self._key = site, key
        env = {"BATCHLINE_API_KEY": key} if key else {}
        self.process = site.start("serve", "--port", port, *flags, env=env, **options)

        def listening():
            assert self.process.poll() is None, self.process.output()
            return re.search(r"serving on http://\S+:(\d+)", self.process.output())

        self.port = int(until(listening)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "unused",
            max_retries=0,
            _strict_response_validation=True,
        )

    def send(self, method, path, body=None, **headers):
        """Returns the connection, whose answer has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def call(self, method, path, body=None, **headers):
        """The status, and the body as JSON where it is."""
        with (connection := self.send(method, path, body, **headers)).getresponse() as response:
            text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def metrics(self):
        lines = self.call("GET", "/metrics")[1].splitlines()
        return {name: float(value) for name, value in (line.split(" ") for line in lines if line[0] != "#")}

    def batch(self, rows, endpoint="/v1/completions", **options):
        with self.site.file(rows).open("rb") as file:
            upload = self.openai.files.create(file=file, purpose="batch")
        return self.openai.batches.create(
            input_file_id=upload.id, endpoint=endpoint, completion_window="24h", **options
        )

    def ended(self, batch):
        def look():
            found = self.openai.batches.retrieve(batch.id)
            return found.status in ("completed", "failed", "cancelled") and found

        return until(look, 240)


def name_models(site, **models):
    """Over HTTP, a folder is reached only through an alias."""
    lines = [f"{name} = {json.dumps(str(folder))}" for name, folder in models.items()]
    (config := site.folder / "config.toml").write_text("\n".join(["[aliases]", *lines]))
    site.environment["BATCHLINE_CONFIG"] = str(config)


def batch_rows(count, model="tiny", max_tokens=4):
    body = {"model": model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return [
        {
            "custom_id": f"r{index}",
            "method": "POST",
            "url": "/v1/completions",
            "body": body | {"prompt": f"row {index}"},
        }
        for index in range(count)
    ]
