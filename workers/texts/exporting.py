"""Have the engine's own code load a tokenizer in a child process, and hand it over as the `tokenizers` library's JSON.

A checkpoint's tokenizer.json will not do, since it may be missing, and transformers may build another tokenizer from
it. transformers imports torch, which a worker does not.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from ...models.errors import ModelError, WorkerLacks, loading

SECONDS = 300  # for the child


@dataclass(frozen=True)
class TokenizerFiles:
    """Say where a model's config and tokenizer are, and how they may be read."""

    folder: Path
    adapter: Path | None  # which may bring a tokenizer of its own
    trusted: bool
    runs_elsewhere: bool  # on another engine, so it need not be a model that ours can run


@dataclass(frozen=True)
class ExportedTokenizer:
    """Hold all that is needed to tokenise texts as the engine does."""

    definition: str  # as JSON
    controls: list[int]
    unknown: int | None  # the token for what the vocabulary lacks
    context: int | None


@dataclass(frozen=True)
class _Failure:
    """Hold a ModelError on its way from the child."""

    cause: str
    worker_lacks: bool


_FILES = TypeAdapter(TokenizerFiles)
_OUTCOME: TypeAdapter[ExportedTokenizer | _Failure] = TypeAdapter(ExportedTokenizer | _Failure)


def export_tokenizer(files: TokenizerFiles) -> ExportedTokenizer:
    """Load a tokenizer, which takes some seconds. Raises ModelError, or ChildProcessError if the child fails."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "outcome.json")  # not stdout, where a model's own code may print
        command = [sys.executable, "-P", "-m", __name__, _FILES.dump_json(files), path]
        try:
            subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, check=True
            )
        except subprocess.TimeoutExpired:
            raise ChildProcessError(f"loading it took over {SECONDS} seconds") from None
        except subprocess.CalledProcessError as error:
            last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise ChildProcessError(f"its loader ended with status {error.returncode}: {last_line}") from None
        outcome = _OUTCOME.validate_json(path.read_bytes())
    if isinstance(outcome, _Failure):
        raise (WorkerLacks if outcome.worker_lacks else ModelError)(outcome.cause)
    return outcome


def export_here(files: TokenizerFiles) -> ExportedTokenizer:
    """Load a tokenizer in this process, and so import torch. Raises ModelError."""
    import transformers

    from ...engine.options import EngineOptions, Model
    from ...engine.prompts.adapter_inputs import AdapterInputs
    from ...engine.prompts.input_processor import InputProcessor
    from ...models.text.tokenizer import Tokenizer

    options = EngineOptions(trust_remote_code=files.trusted)
    with loading():
        try:
            inputs = InputProcessor("it", files.folder, options)
            if files.adapter:
                adapter, base = (Model("", "it", str(one), options) for one in (files.adapter, files.folder))
                inputs = AdapterInputs().processor_for(adapter, base, inputs)
            tokenizer = inputs.tokenizer
            context = inputs.context
        except ModelError:
            if not files.runs_elsewhere:
                raise
            tokenizer = Tokenizer(files.folder, transformers.PreTrainedConfig(), files.trusted)
            context = None
        inner = tokenizer.inner
        if not inner.is_fast:
            raise ModelError("its tokenizer does not say where in a text each token stands")
        controls = [
            token
            for token, added in inner.added_tokens_decoder.items()
            if tokenizer.controls.shield(added.content) != added.content
        ]
        return ExportedTokenizer(inner.backend_tokenizer.to_str(), controls, inner.unk_token_id, context)


def _main(files: str, path: str) -> None:
    try:
        outcome = export_here(_FILES.validate_json(files))
    except ModelError as error:
        outcome = _Failure(str(error), isinstance(error, WorkerLacks))
    Path(path).write_bytes(_OUTCOME.dump_json(outcome))


if __name__ == "__main__":
    _main(*sys.argv[1:])
