"""Activations as the bytes that travel between stages."""

import torch
from torch import Tensor, nn

BLOCK = 64  # values of one token that share a scale in int8


def encode(hidden: Tensor, compression: str) -> Tensor:
    """hidden is [tokens, width]. No token's bytes depend on another's."""
    if compression == "int8":
        blocks = nn.functional.pad(hidden.float(), (0, -hidden.shape[1] % BLOCK)).view(-1, BLOCK)
        # A few channels are hundreds of times larger than the rest, so each block's largest travels apart.
        places = blocks.abs().argmax(1, keepdim=True)
        largest, rest = blocks.gather(1, places), blocks.scatter(1, places, 0.0)
        scales = (rest.abs().amax(1, keepdim=True) / 126).clamp(min=1e-30).bfloat16()
        parts = [largest, scales, places.to(torch.uint8), (rest / scales.float()).round_().to(torch.int8)]
        return torch.cat([part.view(-1).view(torch.uint8) for part in parts])
    return (
        (hidden.bfloat16() if compression == "bfloat16" else hidden).contiguous().view(-1).view(torch.uint8)
    )


def decode(data: Tensor, shape: list[int], dtype: torch.dtype, compression: str) -> Tensor:
    if compression == "int8":
        largest, scales, places, rest = data.split(
            [size * len(data) // (BLOCK + 7) for size in (4, 2, 1, BLOCK)]
        )
        blocks = rest.view(torch.int8).view(-1, BLOCK) * scales.view(torch.bfloat16).float()[:, None]
        blocks.scatter_(1, places.long()[:, None], largest.view(torch.float32)[:, None])
        return blocks.view(shape[0], -1)[:, : shape[1]].to(dtype).contiguous()
    return data.view(torch.bfloat16 if compression == "bfloat16" else dtype).view(shape).to(dtype)
