"""Read one matrix from the tensors that each quantisation format stores for it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..checkpoints.quantisation import Scheme, refuse
from ..quantised import Code, QuantisedWeight, pack, unpack

Parts = Mapping[str, Tensor]  # by the last word of their names

# Which of a word's eight outputs lie in the low halves of its four bytes, and which in the high ones.
_AWQ_LOW = [0, 4, 1, 5]
_AWQ_HIGH = [2, 6, 3, 7]
# The tensors that may lie beside a matrix and are no part of it. Activations are scaled as they come, and the KV
# cache not at all, so their stored scales have no use.
UNUSED = {
    *("bias", "weight_shape", "input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "act_scale", "k_scale", "v_scale", "kv_scale"),
}
_KNOWN = {
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"),
    *("qweight", "qzeros", "scales", "g_idx", "blocks"),
}


class Misfit(Exception):
    """Say that the tensors do not make a matrix of the model's shape."""


def read_quantised(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> QuantisedWeight:
    """Read a matrix of the model's [outputs, inputs]. Raises Misfit, or ModelError for a scheme that we lack."""
    if unknown := parts.keys() - _KNOWN:
        refuse(scheme.method, f"with {min(unknown)}")
    try:
        if "blocks" in parts:
            return _mxfp4(parts, shape)
        if "qweight" in parts:
            return {"awq": _awq, "gptq": _gptq}[scheme.method](parts, scheme, shape)
        if "weight_packed" in parts:
            return _packed_integers(parts, scheme, shape)
        return _bytes(parts, scheme, shape)
    except KeyError as error:
        raise Misfit(f"it lacks its {error.args[0]}") from None


def _expect(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape != shape:
        raise Misfit(f"a tensor is {list(tensor.shape)} where {list(shape)} would fit")
    return tensor


def _bytes_of(words: Tensor) -> Tensor:
    """View int32 [rows, words] as uint8 [rows, bytes]."""
    if words.dtype != torch.int32:
        raise Misfit(f"a tensor is {words.dtype} where torch.int32 would fit")
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _integer_code(words: int, inputs: int, scheme: Scheme) -> Code:
    """Tell a matrix's code from its size, since a checkpoint may give each module its own number of bits."""
    for code in (Code.INT4, Code.INT8):
        if words == _words(inputs, code.bits):
            return code
    refuse(scheme.method, f"{round(words * 32 / inputs)} bits")


def _span(total: int, pieces: int, stated: tuple[int, ...]) -> int:
    """Work out how many of a matrix's rows or columns share each of so many scales. The last piece may be short."""
    for size in (total, 1, *stated):
        if -(-total // size) == pieces:
            return size
    raise Misfit(f"{pieces} scales do not fit {total} weights")


def _weight(
    code: Code,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    scheme: Scheme,
    shape: tuple[int, int],
) -> QuantisedWeight:
    """Assemble a matrix, from a scale and an unpacked zero for each block. `groups` may name each input's group."""
    outputs, inputs = shape
    codes = _expect(codes[:, : -(-inputs * code.bits // 8)], outputs, -(-inputs * code.bits // 8))
    if scales.itemsize == 1:
        scales = _powers_of_two(scales)
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
    group = _span(inputs, scales.shape[1], scheme.groups)
    if group % 8 and group != inputs:
        refuse(scheme.method, f"groups of {group}")
    block_of_row = torch.arange(outputs) // _span(outputs, len(scales), scheme.block_rows)
    if code.is_integer:
        if zeros is None:
            zeros = torch.full(scales.shape, 1 << code.bits - 1, dtype=torch.uint8)
        zeros = _expect(zeros.reshape(-1, 1) if zeros.ndim < 2 else zeros, *scales.shape)
        zeros = pack(zeros[block_of_row], code.bits)
    order = None
    usual = torch.arange(inputs) // group
    # compressed-tensors writes -1 where it has not set an order.
    if groups is not None and (_expect(groups, inputs) != usual).any() and groups.max() >= 0:
        in_order, order = groups.sort(stable=True)
        if (in_order != usual).any():
            refuse(scheme.method, "groups of unequal size")
        codes = pack(unpack(codes, code.bits)[:, order], code.bits)
        order = order.int()
    return QuantisedWeight(code, inputs, group, codes, scales[block_of_row], zeros, order)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """Widen E8M0 scales to bfloat16, which holds them exactly since they are its own exponents."""
    if exponents.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise Misfit(f"its scales are {exponents.dtype}")
    return (exponents.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)


def _mxfp4(parts: Parts, shape: tuple[int, int]) -> QuantisedWeight:
    outputs, inputs = shape
    codes = _expect(parts["blocks"], outputs, inputs // 32, 16).flatten(1)
    scales = _powers_of_two(_expect(parts["scales"], outputs, inputs // 32))
    return QuantisedWeight(Code.FP4, inputs, 32, codes, scales)


def _bytes(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> QuantisedWeight:
    """Read FP8 or int8, a byte for each weight. Despite its name, `weight_scale_inv` multiplies too."""
    weight = _expect(parts["weight"], *shape)
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    groups = parts.get("weight_g_idx")
    if weight.dtype == torch.float8_e4m3fn:
        return _weight(Code.FP8, weight.view(torch.uint8), scales, None, groups, scheme, shape)
    if weight.dtype != torch.int8 or scheme.method != "compressed-tensors":
        refuse(scheme.method, f"{str(weight.dtype).removeprefix('torch.')} weights")
    zeros = _unsigned(parts["weight_zero_point"]) if "weight_zero_point" in parts else None
    return _weight(Code.INT8, _unsigned(weight), scales, zeros, groups, scheme, shape)


def _unsigned(signed: Tensor, bits: int = 8) -> Tensor:
    return signed.to(torch.int8).view(torch.uint8) + (1 << bits - 1)


def _packed_integers(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> QuantisedWeight:
    """Read compressed-tensors' integers: codes packed along the inputs, and zeros along the outputs or not at all."""
    outputs, inputs = shape
    words = parts["weight_packed"]
    code = _integer_code(words.shape[-1], inputs, scheme)
    zeros = parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(_bytes_of(zeros.T), code.bits)[:, :outputs].T
    elif zeros is not None:
        zeros = _unsigned(zeros, code.bits)
    groups = parts.get("weight_g_idx")
    return _weight(code, _bytes_of(words), parts["weight_scale"], zeros, groups, scheme, shape)


def _gptq(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> QuantisedWeight:
    """Read GPTQ's transposed tensors. Codes are packed along the inputs, and zeros along the outputs."""
    outputs, inputs = shape
    code = _integer_code(len(parts["qweight"]), inputs, scheme)
    words = parts["qzeros"]
    if scheme.zeros_less_one:  # added to the whole word, since a zero of 0 borrowed from its neighbour
        words = words + (0x11111111 if code is Code.INT4 else 0x01010101)
    zeros = unpack(_bytes_of(words), code.bits)[:, :outputs].T
    codes = _bytes_of(parts["qweight"].T)
    return _weight(code, codes, parts["scales"].T, zeros, parts.get("g_idx"), scheme, shape)


def _awq(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> QuantisedWeight:
    """Read AWQ's tensors, which are transposed, and packed along the outputs in an order of its own."""
    outputs, inputs = shape
    codes = _awq_by_output(_expect(parts["qweight"], inputs, outputs // 8))
    zeros = unpack(_awq_by_output(parts["qzeros"]), 4)[:, : len(parts["qzeros"])]
    return _weight(Code.INT4, codes, parts["scales"].T, zeros, None, scheme, shape)


def _awq_by_output(words: Tensor) -> Tensor:
    """Repack int32 [count, outputs / 8] as codes [outputs, count / 2]. Pairing them first halves the transposing."""
    rows = _bytes_of(words)
    even, odd = nn.functional.pad(rows, (0, 0, 0, len(rows) % 2)).unflatten(0, (-1, 2)).unbind(1)
    codes = rows.new_empty(words.shape[1], 8, len(even))
    for outputs, pairs in ((_AWQ_LOW, even & 15 | odd << 4), (_AWQ_HIGH, even >> 4 | odd & 240)):
        codes[:, outputs] = pairs.T.contiguous().view(len(codes), 4, -1)
    return codes.flatten(0, 1)
