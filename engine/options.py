"""How to run the engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    threads: int | None = None  # for each rank; None shares the machine's cores among the ranks
    pipeline: int = 1
    kv_cache: int | None = None  # bytes for each rank; None takes a share of the free memory
    max_batch_tokens: int | None = None
    max_context: int | None = None
    trust_remote_code: bool = False
    graphs: bool = True  # on a GPU
    halvings: int = 0  # of the batch and of an automatic KV cache, after running out of memory

    @property
    def step_tokens(self) -> int:
        return max((self.max_batch_tokens or (8192 if self.device == "cuda" else 512)) >> self.halvings, 1)

    def precision(self, device: str, stated: str | None) -> str:
        """All that these options change in a result, given the type that the checkpoint states."""
        automatic = stated if device == "cuda" and stated in ("bfloat16", "float16") else "float32"
        return (automatic if self.dtype == "auto" else self.dtype) + (
            f"+{self.quantize}" if self.quantize else ""
        )
