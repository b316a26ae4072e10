"""What each feature costs, as a ratio between runs of batchline itself on SmolLM2-135M."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from tests.support.perplexity import perplexity
from tests.support.ranks import SMOL, Ranks, checkpoint
from tests.support.requests import request_of
from tests.support.servers import Servers
from tests.support.site import Site

from .measuring import Run, choose, compute_seconds, ratios, run_job
from .workloads import make_rows, prose

SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "score": {"type": "integer"},
        "words": {"type": "array", "items": {"type": "string"}, "minItems": 40},
    },
    "required": ["topic", "score", "words"],
    "additionalProperties": False,
}


@contextmanager
def started(**options: Any) -> Iterator[Ranks]:
    with closing(Ranks(**options)) as ranks:
        yield ranks


def bare(ranks: Ranks, rows: list[dict[str, Any]], **settings: Any) -> Run:
    """The engine alone, with an empty prefix cache."""
    requests = [
        request_of(
            prompts=[row["prompt"]], max_tokens=row["max_tokens"], ignore_eos=True, seed=seed, **settings
        )
        for seed, row in enumerate(rows)
    ]
    ranks.run(SMOL, [request_of(prompts=["warm"], max_tokens=1, **settings)], fresh=True)
    folder, began = checkpoint(SMOL), time.perf_counter()
    results = ranks.run(folder, requests)
    return Run(
        time.perf_counter() - began, 0, {"completion": sum(result["completion_tokens"] for result in results)}
    )


def sampling(runs: int) -> None:
    rows = [row | {"max_tokens": 24} for row in make_rows("decode", 64)]
    with started() as ranks:
        settings = {
            "greedy": {},
            "top-p": {"temperature": 0.8, "top_p": 0.9},
            "a JSON schema": {"grammar": ("json", SCHEMA)},
        }
        ratios({name: partial(bare, ranks, rows, **one) for name, one in settings.items()}, runs)


def scoring(runs: int) -> None:
    rng = random.Random(0)
    contexts = [prose(rng, 300) for _ in range(50)]
    rows = [
        {"prompt": f"{context} {prose(rng, 6)}", "max_tokens": 0} for _ in range(4) for context in contexts
    ]
    with started() as ranks:
        ratios(
            {
                f"{endings} endings": partial(bare, ranks, rows[: 50 * endings], echo=True, logprobs=1)
                for endings in (1, 4)
            },
            runs,
        )


def pipeline(runs: int) -> None:
    rows = make_rows("mixed", 128)
    with started(threads=1) as one, started(threads=1, pipeline=2) as two:
        ratios({"two one-thread ranks": partial(bare, two, rows), "one": partial(bare, one, rows)}, runs)


def replicas(runs: int) -> None:
    rows = make_rows("decode", 256)
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        job = partial(run_job, site, rows, "--model", SMOL, "--replicas")
        ratios({"one replica": partial(job, 1), "two": partial(job, 2)}, runs)


def service(runs: int) -> None:
    rows = make_rows("shared-prefix", 256)
    with ExitStack() as stack:
        site = stack.enter_context(
            Site(stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(Servers()), 30)
        )

        def served() -> Run:
            worker = site.start("worker", "--device", "cpu")
            site.finish(job := site.submit(rows, model=SMOL), timeout=3600)
            site.stop(worker)
            return Run(compute_seconds(status := site.client.status(job)), 0, status["tokens"])

        ratios(
            {"the bare engine": partial(bare, stack.enter_context(started()), rows), "the service": served},
            runs,
        )


def reuse(_runs: int) -> None:
    rows = [row | {"max_tokens": 4} for row in make_rows("decode", 600)]
    changed = [
        row | {"prompt": f"So {row['prompt']}"} if index % 20 == 0 else row for index, row in enumerate(rows)
    ]
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        jobs = {"the first run": rows, "5% changed": changed, "nothing changed": rows}
        ratios(
            {name: partial(run_job, site, job, "--model", SMOL, "--reuse") for name, job in jobs.items()}, 1
        )


def quality(_runs: int) -> None:
    with started() as ranks:
        exact = perplexity(ranks, SMOL, 24)
        for options in (
            {"dtype": "bfloat16"},
            {"quantize": "int8"},
            {"quantize": "fp8"},
            {"kv_cache_dtype": "fp8"},
        ):
            print(
                f"perplexity with {options}: {perplexity(ranks, SMOL, 24, **options) / exact - 1:+.2%} on {exact:.2f}",
                flush=True,
            )


def memory(_runs: int) -> None:
    """SmolLM2's context is 8,192, so the long prompt goes to a copy that states a longer one."""
    source, token_bytes, weights = checkpoint(SMOL).folder, 30 * 2 * 192 * 4, 134.5e6 * 4
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        (model := site.folder / "model").mkdir()
        for path in source.glob("*.*"):
            (model / path.name).symlink_to(path.resolve())
        (model / "config.json").unlink()
        (model / "config.json").write_text((source / "config.json").read_text().replace("8192", "16384"))
        for tokens in (16, 16_000):
            run = run_job(
                site, [{"prompt": prose(random.Random(0), tokens), "max_tokens": 4}], "--model", model
            )
            beyond = run.peak - weights - tokens * token_bytes
            print(
                f"{tokens:,} tokens: {run.seconds:.0f} s, peak {run.peak / 1e6:,.0f} MB, "
                f"{beyond / 1e6:,.0f} MB beyond the weights and the KV cache",
                flush=True,
            )


if __name__ == "__main__":
    choose(__doc__, [sampling, scoring, pipeline, replicas, service, reuse, quality, memory])
