"""Telling that a checkpoint is quantised. Its numbers mean nothing without their scales, though they may well load."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .files import read_json

# Where the tools state their scheme: under a key of config.json, or in a file beside it.
_KEYS = ("quantization_config", "compression_config", "quantization")
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_ADVICE = "Use the checkpoint that it was made from, with --quantize int8 if memory is short"
_MAX_HEADER = 100 << 20  # bytes, as safetensors has it


def refuse_quantised(folder: Path, stated: dict[str, Any]) -> None:
    """`stated` is its config.json. Weights that are already here are looked at too, in case it does not say."""
    if scheme := _stated_scheme(folder, stated) or _stored_scheme(folder):
        raise ModelError(f"it is quantised with {scheme[:80]}, which batchline does not compute. {_ADVICE}")


def _stated_scheme(folder: Path, stated: dict[str, Any]) -> str | None:
    found = [(part.get(key), key) for part in (stated, stated.get("text_config") or {}) for key in _KEYS]
    found += [(read_json(folder / name), tool) for name, tool in _FILES.items()]
    for settings, source in found:
        if settings and isinstance(settings, dict):
            method = settings.get("quant_method") or ("mlx" if source == "quantization" else source)
            algorithm = settings.get("quant_algo") or settings.get("format")
            return f"{method} ({algorithm})" if algorithm else str(method)
    return None


def _stored_scheme(folder: Path) -> str | None:
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            try:
                header = json.loads(file.read(min(size, _MAX_HEADER)))
            except ValueError:
                raise ModelError(f"its {path.name} is damaged, or is only a Git LFS pointer") from None
        for name, tensor in header.items():
            if name.endswith("weight") and tensor["dtype"] not in ("F64", "F32", "F16", "BF16"):
                return f"{tensor['dtype']} weights"
    return None
