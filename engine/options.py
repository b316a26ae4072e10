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
    max_batch_tokens: int = 512
    max_context: int | None = None
    trust_remote_code: bool = False
    halvings: int = 0  # of the batch and of an automatic KV cache, after running out of memory

    def precision(self, device: str, stated: str | None) -> str:
        """All that these options change in a result, given the type that the checkpoint states."""
        automatic = stated if device == "cuda" and stated in ("bfloat16", "float16") else "float32"
        return (automatic if self.dtype == "auto" else self.dtype) + (
            f"+{self.quantize}" if self.quantize else ""
        )
