"""Say how to run the engine: by the user's options, and by the policy of each kind of device."""

from dataclasses import dataclass, replace

from ..models.hardware import processor
from ..models.precision import A100, ADA, Precision

QUANTISATIONS = ("int8", "fp8")
KV_CACHE_DTYPES = ("auto", "fp8")
DTYPES = ("auto", "fastest", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class DevicePolicy:
    """Say how work is arranged on one kind of device. The defaults suit a CPU."""

    step_tokens: int = 256  # in one step, unless --max-batch-tokens says otherwise
    pooled_tokens: int = 1024  # in a padded batch. A CPU is fastest while the activations stay in its caches
    # It computes while the host goes on, and must never wait. So steps are planned ahead, and a thread tokenises.
    works_ahead: bool = False
    paces_prompts: bool = True  # see `scheduling/pacing.py`
    has_own_memory: bool = False  # which only the running model's weights and cache are in
    # Of those that no row holds. A host's memory is taken only as it is touched, so they should not fill the cache.
    remembered_pages: int | None = 128
    tower_dtype: str | None = "float32"  # of a model's vision tower. None: the model's own


POLICIES = {
    "cpu": DevicePolicy(),
    "mps": DevicePolicy(step_tokens=2048, pooled_tokens=16_384, tower_dtype=None),
    "cuda": DevicePolicy(
        step_tokens=8192,
        pooled_tokens=16_384,
        works_ahead=True,
        paces_prompts=False,
        has_own_memory=True,
        remembered_pages=None,
        tower_dtype=None,
    ),
}


@dataclass(frozen=True)
class EngineOptions:
    """Hold a user's settings for a worker's ranks and the models on them."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    kv_cache_dtype: str = "auto"
    threads: int | None = None  # for each rank; None shares the machine's cores among the ranks
    replicas: int | None = None  # groups on this machine; None leaves it to its cores
    pipeline: int = 1
    tensor: int = 1  # ranks in each stage
    compression: str = "none"  # of activations between stages
    balance_quality: float = 0.75
    model_cache: int | None = None  # bytes for a host's ranks together; None takes a share of its memory
    kv_cache: int | None = None  # bytes for each rank; None takes a share of the free memory
    max_batch_tokens: int | None = None
    max_context: int | None = None
    trust_remote_code: bool = False
    graphs: bool = True  # on a GPU
    kernels: str = "auto"  # or "plain", for torch's own operations in place of all the tuned kernels

    def precision(
        self, device: str, stated: str | None = None, capability: int | None = None, fp8: bool = False
    ) -> Precision:
        """Settle the precision, given the type that the checkpoint states and whether it was made for FP8."""
        dtype = self.dtype
        follows_checkpoint = dtype in ("auto", "fastest")
        if dtype == "fastest" and device == "cpu":
            dtype = "bfloat16" if processor.multiplies_bfloat16() else "float32"
        elif follows_checkpoint:
            otherwise = "float32" if dtype == "auto" else "bfloat16"
            dtype = stated if device != "cpu" and stated in ("bfloat16", "float16") else otherwise
            if dtype == "bfloat16" and capability and capability < A100:
                dtype = "float16"
        in_fp8 = fp8 and follows_checkpoint and (capability or 0) >= ADA
        return Precision(dtype, self.quantize, self.kv_cache_dtype == "fp8", in_fp8)

    def describe(self, precision: Precision) -> str:
        """Name all that changes a result, which is what jobs are pinned to and answers are reused by."""
        if self.pipeline > 1 and self.compression not in ("none", precision.dtype):
            return f"{precision}+{self.compression} between {self.pipeline} stages"
        return str(precision)


@dataclass(frozen=True)
class Model:
    """Name a checkpoint or an adapter, and how to run it."""

    key: str  # two with the same key are the same
    name: str
    folder: str  # on the first rank's host
    options: EngineOptions
    commit: str | None = None
    fingerprint: str = ""
    plain_kernels: tuple[str, ...] = ()  # the back ends and operations that have failed their check
    halvings: int = 0  # of the batch and of an automatic KV cache, after running out of memory
    fp8_checkpoint: bool = False  # as in `Precision`

    @property
    def precision(self) -> Precision:
        """Return the precision, whose dtype is settled in the options before the ranks get a model."""
        return replace(self.options.precision(self.options.device), fp8_checkpoint=self.fp8_checkpoint)

    def step_tokens(self, policy: DevicePolicy) -> int:
        """Return the most tokens that one step may have."""
        return max((self.options.max_batch_tokens or policy.step_tokens) >> self.halvings, 1)
