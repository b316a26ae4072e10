"""`batchline serve`, on Postgres, Redis and S3: its memory under a large file, and direct requests against a batch."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tests.support.ranks import SMOL
from tests.support.servers import Servers, until
from tests.support.serving import Api, batch_rows
from tests.support.site import Site

from .measuring import Run, choose, ratios
from .workloads import make_rows, prose


@contextmanager
def service(embedded: bool = False) -> Iterator[Site]:
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext() if embedded else Servers() as servers,
        Site(folder, servers, lease_seconds=30) as site,
    ):
        yield site


def peak(api: Api) -> str:
    kilobytes = Path(f"/proc/{api.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return f"the server's peak is {int(kilobytes) * 1024 / 1e6:.0f} MB"


def upload(_runs: int) -> None:
    """The server is killed while it reads the file, and another takes over."""
    with service() as site:
        rng, rows, [row] = random.Random(0), 0, batch_rows(1, SMOL)
        prompts = [prose(rng, 350) for _ in range(1000)]
        with (path := site.folder / "large.jsonl").open("w") as file:
            while file.tell() < 1e9:
                body = row["body"] | {"prompt": f"{rows}. {rng.choice(prompts)}"}
                print(json.dumps(row | {"custom_id": str(rows := rows + 1), "body": body}), file=file)
        api, began = Api(site), time.perf_counter()
        with path.open("rb") as file:
            stored = api.openai.files.create(file=file, purpose="batch")
        print(
            f"uploaded {stored.bytes:,} bytes in {time.perf_counter() - began:.0f} s; {peak(api)}", flush=True
        )
        with api.openai.files.with_streaming_response.content(stored.id) as response:
            print(f"downloaded {sum(map(len, response.iter_bytes())):,} bytes; {peak(api)}", flush=True)
        batch = api.openai.batches.create(
            input_file_id=stored.id, endpoint=row["url"], completion_window="24h"
        )
        time.sleep(5)
        api.process.kill()
        api = Api(site)
        total = until(
            lambda: time.sleep(1) or api.openai.batches.retrieve(batch.id).request_counts.total, 900
        )
        print(f"after a restart the batch has {total:,} of {rows:,} rows; {peak(api)}", flush=True)


def direct(runs: int, embedded: bool = False) -> None:
    """64 callers, each of whom sends a new request as soon as the last is answered."""
    with service(embedded) as site:
        site.start("worker", "--device", "cpu", "--preload", SMOL)
        api, turns = Api(site), iter(range(1000))
        until(lambda: api.openai.models.list().data)

        def bodies() -> list[dict[str, Any]]:
            opening = next(turns)  # so that no run finds the last one's prompts in the prefix cache
            rows = make_rows("mixed", 256)
            return [
                row | {"model": SMOL, "temperature": 0, "prompt": f"{opening} {row['prompt']}"}
                for row in rows
            ]

        def as_batch() -> Run:
            rows = [row | {"body": body} for row, body in zip(batch_rows(256), bodies(), strict=True)]
            began = time.perf_counter()
            site.client.wait((batch := api.batch(rows)).id)
            return Run(time.perf_counter() - began, 0, {"completion": api.ended(batch).usage.output_tokens})

        def as_requests() -> Run:
            with ThreadPoolExecutor(64) as pool:
                began = time.perf_counter()
                answers = list(pool.map(lambda body: api.call("POST", "/v1/completions", body)[1], bodies()))
            tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
            return Run(time.perf_counter() - began, 0, {"completion": tokens})

        ratios({"direct requests": as_requests, "a batch": as_batch}, runs)


def direct_embedded(runs: int) -> None:
    direct(runs, embedded=True)


if __name__ == "__main__":
    choose(__doc__, [upload, direct, direct_embedded])
