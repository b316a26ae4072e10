"""Say in what numbers a model is computed. Imports neither torch nor transformers."""

from dataclasses import dataclass

# The capabilities of NVIDIA's cards, as in sm_90.
A100 = 80  # the first with bfloat16, and the least that the tuned kernels are written for
ADA = 89  # the first with FP8
HOPPER = 90


@dataclass(frozen=True)
class Precision:
    """Hold every setting that changes a model's results beyond rounding. None of them is ever chosen by timing."""

    dtype: str = "float32"
    quantize: str | None = None  # the format that weights are rounded to as they load
    fp8_kv_cache: bool = False
    fp8_checkpoint: bool = False  # its FP8 weights are multiplied in FP8, as its makers meant

    @property
    def multiplies_fp8(self) -> bool:
        """Say whether the activations that meet FP8 weights are rounded to FP8 too."""
        return self.quantize == "fp8" or self.fp8_checkpoint

    @property
    def numbers(self) -> str:
        """Name the format in which kernels keep a weight that they are given as floats."""
        return "int8" if self.quantize == "int8" else self.dtype

    def __str__(self) -> str:
        parts = [
            self.dtype,
            self.quantize,
            self.fp8_checkpoint and "fp8 activations",
            self.fp8_kv_cache and "fp8 KV cache",
        ]
        return "+".join(part for part in parts if part)
