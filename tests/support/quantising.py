"""Quantised checkpoints, made from plain ones by rounding to the nearest, and what each should compute.

compressed-tensors writes its own formats. The others are written here, and tests/models/test_quantised_by_tools.py
holds the GPTQ and AWQ writers against those formats' own loaders.
"""

import re
import shutil
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from .published import edit_config

# The matrices of the layers, but for a router's.
MATRICES = r"\.\d+\..*(_proj|\.w[123]|dense\w*|query_key_value|c_attn|c_fc)\.weight$"
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(codes, bits):
    """int32 [rows, words], with the first code in the lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(1, (-1, len(shifts))) << shifts).sum(2).int()


def _rounded(weight, bits, groups):
    """Codes [outputs, inputs], scales and zeros [outputs, groups], and the matrix that they stand for."""
    most = 2**bits - 1
    own = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1) for part in own], 1).clamp(max=0)
    scales = ((torch.stack([part.amax(1) for part in own], 1).clamp(min=0) - low) / most).half()
    zeros = (-low / scales).round().clamp(0, most)
    zeros[0, 0] = 0  # which GPTQ's first format cannot simply store one less of
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _gptq(weight, bits, group_size, desc_act, checkpoint_format, **_):
    inputs = weight.shape[1]
    places = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        if desc_act
        else torch.arange(inputs)
    )
    groups = places // (group_size if group_size > 0 else inputs)
    codes, scales, zeros, matrix = _rounded(weight, bits, groups)
    qzeros = _words(zeros.T, bits)
    if checkpoint_format == "gptq":
        qzeros -= _words(torch.ones(1, 32 // bits), bits)
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": qzeros,
        "scales": scales.T,
        "g_idx": groups.int(),
    }, matrix


def _awq(weight, group_size, **_):
    codes, scales, zeros, matrix = _rounded(weight, 4, torch.arange(weight.shape[1]) // group_size)
    qweight, qzeros = (
        _words(one.T.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for one in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, matrix


def _fp8(weight, weight_block_size=None, **_):
    rows, columns = weight_block_size or weight.shape
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    parts = {"weight_scale_inv": scales} if weight_block_size else {"weight_scale": scales[0, 0]}
    return parts | {"weight": codes}, codes.float() * spread


def gptq(bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    settings = {
        "bits": bits,
        "group_size": group_size,
        "desc_act": desc_act,
        "checkpoint_format": checkpoint_format,
    }
    return {"quant_method": "gptq", "sym": False} | settings


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
FP8_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8_BLOCK = FP8_TENSOR | {"fmt": "e4m3", "weight_block_size": [16, 32]}


def quantise(source, folder, settings, only=MATRICES):
    """Returns the quantised checkpoint, and a plain one with the numbers that it stands for."""
    write = partial({"gptq": _gptq, "awq": _awq, "fp8": _fp8}[settings["quant_method"]], **settings)
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    for path in source.glob("*.safetensors"):
        stored, widened = {}, load_file(path)
        for name, weight in widened.items():
            if not re.search(only, name) or "vision" in name:
                stored[name] = weight
                continue
            is_conv1d = name.startswith("transformer.h.") and ".c_" in name
            parts, matrix = write(weight.float().T if is_conv1d else weight.float())
            widened[name] = (matrix.T if is_conv1d else matrix).contiguous()
            stored |= {name.removesuffix("weight") + part: one.contiguous() for part, one in parts.items()}
        save_file(stored, packed / path.name, {"format": "pt"})
        save_file(widened, plain / path.name, {"format": "pt"})
    return edit_config(packed, quantization_config=settings), plain


def rewrite(folder, change):
    """Give `change` the checkpoint's tensors, to edit in place."""
    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(
        {name: one.contiguous() for name, one in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def to_mxfp4(source, folder):
    """gpt-oss as it is published."""

    def change(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            groups = tensors.pop(name).mT.unflatten(2, (-1, 32))
            exponents = (groups.abs().amax(3) / 6).log2().ceil()
            codes = (
                ((groups / 2 ** exponents[..., None])[..., None] - FP4_VALUES).abs().argmin(4).to(torch.uint8)
            )
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)

    rewrite(shutil.copytree(source, folder), change)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return edit_config(
        folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    )


def compress(source, folder, preset, ignore=("lm_head",), **weights):
    """By compressed-tensors, with one of its preset schemes, of which `weights` may change the weights' settings."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = quantization.QuantizationArgs(**scheme.weights.model_dump() | weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            weight = module.weight.data[None]
            rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[2])
            block = weight.shape[1:] if arguments.strategy == "tensor" else (rows, columns)
            low, high = (sign * torch.max_pool2d(sign * weight, block, ceil_mode=True)[0] for sign in (-1, 1))
            scales, zeros = calculate_qparams(low, high, arguments)
            module.weight_scale.data = scales.view_as(module.weight_scale)
            module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def widen_with_transformers(packed, folder, settings):
    """A plain checkpoint of what transformers, and the format's library behind it, reads from a quantised one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.float32, quantization_config=settings
    )
    vars(model.config).pop("quantization_config", None)
    plain = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    plain.save_pretrained(folder)
    return folder
