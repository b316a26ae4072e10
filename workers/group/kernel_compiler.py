"""Compile the CPU's kernels on a machine's first run, while the model downloads and loads."""

import subprocess
import sys

from ...engine.options import EngineOptions
from ...models.kernels.cpu import kernel_cache


class KernelCompiler:
    """Own the process that fills the kernel cache, which it starts at most once.

    It only saves time. A rank that needs a kernel waits for this process, or compiles the kernel itself.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, options: EngineOptions) -> None:
        # On a CPU the precision does not depend on the checkpoint, so this need not wait for one.
        weights = options.precision("cpu").numbers
        if self._process or weights == "float16" or kernel_cache.is_compiled(weights):
            return
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchline.models.cpu.compiling", weights],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a rank will meet any error too, and report it
            start_new_session=True,
        )

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
