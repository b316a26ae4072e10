"""Loading a model on the best path that can run it."""

from dataclasses import asdict
from pathlib import Path

from ..models.embedder import Embedder
from ..models.errors import ModelError, loading
from ..models.loading import load_whole
from .embedding import EmbeddingRunner
from .general import GeneralRunner
from .options import EngineOptions
from .paged import PagedRunner
from .prompts import Prompter
from .runner import Runner
from .sampler import Sampler
from .station import Station


def start_runner(
    station: Station, folder: Path, prompter: Prompter, options: EngineOptions
) -> tuple[Runner, str, list[list[int]]]:
    """Returns the runner, the name of its path, and each stage's layers."""
    load = {"do": "load", "options": asdict(options)}
    reason = "it makes embeddings"
    if not prompter.embedding:
        station.round(load | {"folder": str(folder)})
        reports = [report for report in station.round({"do": "report", "ranks": []})["ranks"] if report]
        if not (failed := next((report for report in reports if "error" in report), None)):
            if not (pages := min(station.round({"do": "room", "pages": []})["pages"])):
                raise ModelError("--kv-cache is too small for a single page of it")
            station.round({"do": "allocate", "pages": pages})
            runner = PagedRunner(station, pages, len(reports), options)
            prompter.restrict(runner.capacity, "the KV cache", "raise --kv-cache")
            return runner, "the paged path", [report["layers"] for report in reports]
        if failed["pageable"]:
            raise ModelError(failed["error"])
        reason = failed["error"]

    station.round(load | {"folder": None})
    path = f"the general path, on one rank, since {reason}"
    path += ", with no quantisation" * bool(options.quantize)
    layers = [[0, getattr(prompter.config.get_text_config(), "num_hidden_layers", 1)]]
    with loading():
        model = load_whole(
            folder, prompter.config, bool(prompter.embedding), options.dtype, options.trust_remote_code
        ).to(station.ring.device.place)
        if prompter.embedding:
            return EmbeddingRunner(Embedder(folder, model), options), path, layers
    sampler = Sampler(station.ring.device, lambda: prompter.tokenizer, prompter.vocabulary)
    return GeneralRunner(model, sampler, prompter.context, options), path, layers
