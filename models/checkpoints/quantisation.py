"""Read how a checkpoint is quantised, by its own account. Imports neither torch nor transformers.

Its numbers mean nothing without their scales, though they may well load. So a scheme is known in full, or refused.
"""

import json
import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

from ..errors import ModelError
from .contents import read_json

FLOATS = ("F64", "F32", "F16", "BF16")  # as safetensors names them
SCALES = ("weight_scale", "_proj_scale", "_scale_inv", "scales")  # how the names of scales end
# Where the tools state their scheme: under a key of config.json, or in a file beside it.
KEYS = ("quantization_config", "compression_config", "quantization")
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_ADVICE = "Use an FP8, AWQ, GPTQ, W8A8 or W4A16 checkpoint, or the one that it was made from"
_MAX_HEADER = 100 << 20  # bytes, as safetensors has it
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_E4M3 = re.compile(r"fp8|(torch\.)?(float8_|fp8_)?e4m3(fn)?", re.IGNORECASE)  # as the tools spell it

Settings = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    """Hold what the config says. Which matrices are quantised, and to how many bits, is read from the weights."""

    method: str  # "fp8", "compressed-tensors", "awq", "gptq" or "mxfp4"
    bits: int
    groups: tuple[int, ...] = ()  # the stated numbers of inputs that share a scale
    block_rows: tuple[int, ...] = ()  # and of outputs
    zeros_less_one: bool = False  # GPTQ's first format stores each zero so
    skipped: tuple[str, ...] = ()  # patterns for the modules that are not quantised
    floats: bool = False  # its codes are small floats, and not integers
    fp8_activations: bool = False  # it was made to be multiplied in FP8

    def width(self, name: str) -> float | None:
        """Estimate the bytes that each number of a layer's matrix takes, or return None if it is not quantised.

        `name` is the parameter's within the list of layers, such as 0.mlp.up_proj.weight.
        """
        module = f"layers.{name.removesuffix('.weight')}."
        patterns = (f"*{_as_glob(pattern)}.*" for pattern in self.skipped)
        if any(fnmatchcase(module, pattern) for pattern in patterns):
            return None
        if module.endswith((".gate.", ".router.")) or (self.method == "mxfp4" and ".experts." not in module):
            return None
        scale_bytes = 4 if self.bits == 8 else 2.5
        return self.bits / 8 + (scale_bytes / min(self.groups) if self.groups else 0)


def quantised_width(config: Any, name: str) -> float | None:
    """Estimate the bytes of each number of a matrix, by the scheme that `load_config` noted in a config."""
    stated = getattr(config, "quantisation", None)
    return Scheme(**stated).width(name) if stated else None


def _as_glob(pattern: str) -> str:
    """Turn a tool's name, glob or regular expression into a glob that is near enough for an estimate."""
    if pattern.startswith("re:"):
        pattern = pattern[3:].strip("^$").replace(".*", "*").replace("\\d+", "*").replace("\\", "")
    before, layers, after = pattern.partition("layers.")
    return layers + after if layers else before


def read_scheme(folder: Path) -> Scheme | None:
    """Read a checkpoint's scheme, if it is quantised. Refuses one that we do not compute, and needs no weights."""
    stated = read_json(folder / "config.json")
    parts = (stated, stated.get("text_config") or {})
    found = [(part.get(key), key) for part in parts for key in KEYS]
    # DeepSeek-V4 states this beside its scheme, and not in it.
    beside = {key: value for part in parts for key, value in part.items() if key == "expert_dtype" and value}
    found += [(read_json(folder / name), tool) for name, tool in _FILES.items()]
    # Weights that are already here are looked at too, in case it does not say.
    unusual = [
        tensor["dtype"]
        for path in folder.glob("model*.safetensors")
        for name, tensor in read_header(path).items()
        if name.endswith(("weight", "weight_packed", "_proj", "_proj_blocks"))
        and tensor["dtype"] not in FLOATS
    ]
    for settings, source in found:
        if settings and isinstance(settings, dict):
            tool = "mlx" if source == "quantization" else source
            method = str(settings.get("quant_method") or tool).lower()
            if method not in _READERS:
                refuse(method, settings.get("quant_algo") or settings.get("format"))
            for extra in ("rotation", "rotation_config", "transform_config", "adapter"):
                if settings.get(extra):  # each is more to compute at run time
                    refuse(method, f"with its own {extra.removesuffix('_config')}")
            try:
                return _READERS[method](settings | beside)
            except (AttributeError, KeyError, TypeError, ValueError):
                refuse(method, "with settings that cannot be read")
    return refuse(f"{unusual[0]} weights") if unusual else None


def states_fp8_activations(folder: Path) -> bool:
    """Say whether a checkpoint was made to be multiplied in FP8."""
    try:
        scheme = read_scheme(folder)
    except (ModelError, AttributeError, LookupError, TypeError):
        return False  # loading it will say what is wrong
    return bool(scheme and scheme.fp8_activations)


def refuse(method: str, variant: object = None) -> NoReturn:
    name = f"{method} ({variant})" if variant else method
    raise ModelError(f"it is quantised with {name[:70]}, which batchline does not compute. {_ADVICE}")


def read_header(path: Path) -> dict[str, Any]:
    """Read the type and the shape of each tensor in a safetensors file."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(size, _MAX_HEADER)))
        except ValueError:
            raise ModelError(f"its {path.name} is damaged, or is only a Git LFS pointer") from None
    header.pop("__metadata__", None)
    return header


def count_numbers(folder: Path) -> float:
    """Count the numbers in a checkpoint's weights, once they are widened."""
    scheme = read_scheme(folder)
    in_one = {"I32": 32 / scheme.bits, "U8": 8 / scheme.bits} if scheme else {}
    return sum(
        math.prod(tensor["shape"]) * in_one.get(tensor["dtype"], 1)
        for path in folder.glob("model*.safetensors")
        for name, tensor in read_header(path).items()
        if not name.endswith((*SCALES, "qzeros", "weight_zero_point", "g_idx"))
    )


def _sizes(*stated: Any) -> tuple[int, ...]:
    """Keep the stated sizes that are real. The tools write -1 or null for a group that is a whole row."""
    return tuple(int(size) for size in stated if size and int(size) > 0)


def _skipped(settings: Settings) -> tuple[str, ...]:
    keys = ("modules_to_not_convert", "ignored_layers", "ignore")
    return tuple(str(pattern) for key in keys for pattern in settings.get(key) or ())


def _fp8(settings: Settings) -> Scheme:
    if not _E4M3.fullmatch(settings.get("fmt") or "e4m3"):
        refuse("fp8", settings["fmt"])
    if not _E4M3.fullmatch(settings.get("expert_dtype") or "e4m3"):
        refuse("fp8", f"with {settings['expert_dtype']} experts")
    rows, columns = settings.get("weight_block_size") or (128, 128)
    return Scheme(
        "fp8", 8, _sizes(columns), _sizes(rows), skipped=_skipped(settings), floats=True, fp8_activations=True
    )


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", 4, (32,), skipped=_skipped(settings), floats=True)


def _awq(settings: Settings) -> Scheme:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits") or settings.get("w_bit") or 4
    if layout != "gemm":
        refuse("awq", layout)
    if settings.get("backend") == "llm-awq":
        refuse("awq", "llm-awq")
    if bits != 4:
        refuse("awq", f"{bits} bits")
    group = settings.get("group_size") or settings.get("q_group_size")
    return Scheme("awq", 4, _sizes(group), skipped=_skipped(settings))


def _gptq(settings: Settings) -> Scheme:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        refuse("gptq", layout)
    if settings.get("pack_dtype", "int32") != "int32":
        refuse("gptq", f"packed in {settings['pack_dtype']}")
    # GPTQModel and AutoRound each have a key for the modules that have settings of their own.
    own = [one for key in ("dynamic", "extra_config") for one in (settings.get(key) or {}).values()]
    parts = [settings, *(one for one in own if isinstance(one, dict) and one.get("bits") != 16)]
    for part in parts:
        if part.get("bits", settings["bits"]) not in (4, 8):
            refuse("gptq", f"{part['bits']} bits")
    groups = _sizes(*(part.get("group_size") for part in parts))
    return Scheme("gptq", int(settings["bits"]), groups, zeros_less_one=layout == "gptq")


def _compressed_tensors(settings: Settings) -> Scheme | None:
    method = "compressed-tensors"
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(method, sparse)
    every = []
    rounds = []  # for each group of FP8 weights, whether its activations are FP8 too
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            layout = group.get("format") or settings.get("format")
            numbers = f"{weights.get('type', 'int')}{weights['num_bits']}"
            if layout not in _COMPRESSED_FORMATS:
                refuse(method, layout)
            if numbers not in ("int8", "float8") and (numbers, layout) != ("int4", "pack-quantized"):
                refuse(method, f"{numbers}, {layout}")
            every.append(weights)
            if numbers == "float8":
                rounds.append((group.get("input_activations") or {}).get("type") == "float")
    if not every:  # only the KV cache is, and ours keeps its own precision
        return None
    blocks = [weights["block_structure"] for weights in every if weights.get("block_structure")]
    blocks = [block.split("x") if isinstance(block, str) else block for block in blocks]
    return Scheme(
        method,
        bits=max(weights["num_bits"] for weights in every),
        groups=_sizes(*(weights.get("group_size") for weights in every), *(block[1] for block in blocks)),
        block_rows=_sizes(*(block[0] for block in blocks)),
        skipped=_skipped(settings),
        floats=bool(rounds),
        fp8_activations=bool(rounds) and all(rounds),
    )


_READERS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}
