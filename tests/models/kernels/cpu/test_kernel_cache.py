"""Compiling the CPU's kernels ahead of a rank, and the cache that keeps them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from batchline import models
from batchline.models.kernels.cpu import kernel_cache
from tests.support.reference import long_unless
from tests.support.servers import until

COMPILE = [sys.executable, "-m", "batchline.models.cpu.compiling"]
CHOOSE_GREEDILY = """
import numpy as np
from models.kernels.cpu.compiling import load_kernel
from models.kernels.cpu.kernel_cache import SAMPLING

logits, chosen = np.array([[1, 3, 2]], np.float32), np.zeros(1, np.int64)
load_kernel(SAMPLING)(logits, np.zeros((1, 4)), np.zeros(1, np.uint64), np.zeros((1, 4), np.float32), chosen)
print(chosen[0])
"""


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def is_compiled(weights):
    """As a new process sees it, which must get by without the slow imports."""
    script = f"""
import sys
from batchline.models.kernels.cpu.kernel_cache import is_compiled

print(is_compiled({weights!r}))
assert not {{"numba", "torch"}} & sys.modules.keys()
"""
    return {"True\n": True, "False\n": False}[output_of(sys.executable, "-c", script)]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """The folder that processes started by the test use. It begins as a copy of the suite's."""
    for weights in ("float32", "bfloat16"):
        if not kernel_cache.is_compiled(weights):
            output_of(*COMPILE, weights)
    shared = kernel_cache.folder()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return shutil.copytree(shared, tmp_path / "batchline" / "kernels" / shared.name)


@pytest.mark.long
def test_only_the_asked_precision_is_compiled_even_after_a_kill(own_cache):
    for path in own_cache.glob("selecting*"):
        path.unlink()
    assert not is_compiled("bfloat16")

    killed = psutil.Popen([*COMPILE, "bfloat16"])
    until((own_cache / "selecting.lock").exists)
    [child] = killed.children()
    killed.kill()
    killed.wait()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not is_compiled("bfloat16")

    output_of(*COMPILE, "bfloat16")
    assert [is_compiled(weights) for weights in ("float32", "bfloat16", "int8")] == [False, True, False]
    assert len(list(own_cache.glob("selecting*.nbc"))) == 1


def test_compiling_needs_no_torch():
    script = "import sys, batchline.models.kernels.cpu.compiling; print('torch' in sys.modules)"
    assert output_of(sys.executable, "-c", script) == "False\n"


@pytest.mark.parametrize(
    "options",
    [
        long_unless(False, {"dtype": "float32"}),
        {"dtype": "bfloat16"},
        long_unless(False, {"quantize": "int8"}),
    ],
    ids=str,
)
@pytest.mark.long
def test_a_rank_compiles_nothing_more(own_cache, tiny, options):
    output_of(*COMPILE, *options.values())
    script = f"""
from tests.support.ranks import Ranks
from tests.support.requests import request_of

Ranks().run({str(tiny())!r}, [request_of(prompts=["a b c"], temperature=1.0)], **{options})
"""
    log = output_of(
        sys.executable, "-c", script, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"}, stderr=subprocess.STDOUT
    )
    assert log.count("data loaded") == 3
    assert "data saved" not in log


def test_installations_share_a_folder_until_a_source_of_the_kernels_is_edited(tmp_path):
    copy = shutil.copytree(Path(models.__file__).parent, tmp_path / "models")
    script = "from models.kernels.cpu.kernel_cache import folder; print(folder().name)"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    names = [output_of(sys.executable, "-c", script, cwd=tmp_path, env=env).strip()]
    for source in ("kernels/cpu/jit/simd.py", "kernels/cpu/compiling.py", "step.py"):
        (copy / source).write_text((copy / source).read_text() + "\n")
        names.append(output_of(sys.executable, "-c", script, cwd=tmp_path, env=env).strip())
    assert names[0] == kernel_cache.folder().name and len(set(names)) == 4


@pytest.mark.long
def test_an_edit_to_what_a_kernel_calls_is_not_served_stale(own_cache, tmp_path):
    """Numba's own check looks only at the file that holds the kernel."""
    copy = shutil.copytree(Path(models.__file__).parent, tmp_path / "models")
    assert output_of(sys.executable, "-c", CHOOSE_GREEDILY, cwd=tmp_path) == "1\n"
    assert list(own_cache.parent.iterdir()) == [own_cache]  # a second installation shares the kernels

    simd = copy / "kernels" / "cpu" / "jit" / "simd.py"
    simd.write_text(simd.read_text().replace('fcmp_ordered(">", a, b)', 'fcmp_ordered("<", a, b)'))
    assert output_of(sys.executable, "-c", CHOOSE_GREEDILY, cwd=tmp_path) == "-1\n"
