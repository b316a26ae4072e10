"""A tuned kernel that is wrong on this device never reaches a result."""

import re
from types import SimpleNamespace

import pytest
import torch

from batchline.engine.options import EngineOptions
from batchline.models.checkpoints.config import load_config
from batchline.models.checkpoints.files import find_description
from batchline.models.hardware import devices
from batchline.models.kernels import backends
from batchline.models.kernels.checking import Shapes, try_backends
from batchline.models.loading.layers import find_trunk, skeleton
from batchline.models.loading.shapes import expected_uses
from batchline.models.operations import MatrixShape, Operation, Use
from batchline.models.precision import Precision
from batchline.models.splitting.tensor import WHOLE
from tests.support.kernels import CPU, whole_stage
from tests.support.ranks import SMOL
from tests.support.reference import long_unless, reference_logprobs
from tests.support.site import read_rows

PROMPT = list(range(5, 45))


def run(site, folder, *flags, **options):
    """What it said. Its logprobs must be transformers'."""
    row = {"prompt": PROMPT, "model": str(folder), "max_tokens": 1, "echo": True, "logprobs": 0}
    done = site.cli("run", site.file([row]), "--device", "cpu", *flags, **options)
    [result] = read_rows(done.stdout)
    expected = reference_logprobs(folder, PROMPT)
    wanted = [*expected[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), expected[-1].max().item()]
    assert result["result"]["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-3)
    return done.stderr


@pytest.mark.parametrize(
    ("faults", "split"),
    [
        ({"attention": "differs", "linear": "LLVM cannot select", "sampling": "differs"}, "--pipeline"),
        long_unless(False, {"MLP block": "differs"}, "--tensor"),
        long_unless(False, {"linear": "differs"}, "--pipeline"),
    ],
    ids=str,
)
def test_a_kernel_that_differs_or_fails_is_replaced_and_named(embedded, tiny, faults, split):
    said = run(embedded, tiny(), split, 2, faults={"bad_kernels": faults})
    assert set(re.findall(r"the Numba ([\w ]+) kernel is replaced", said)) == faults.keys()
    assert all(fault in said for fault in faults.values())


@pytest.mark.parametrize(
    ("operation", "method", "family"),
    [
        (Operation.HEAD, "forward", "llama"),
        (Operation.EXPERTS, "forward", "mixtral"),
        (Operation.RECURRENCE, "convolve", "qwen3.5"),
        (Operation.RECURRENCE, "scan", "qwen3.5"),
        (Operation.ATTENTION_BLOCK, "forward", "qwen3"),
        (Operation.MLP_BLOCK, "forward", "qwen3"),
    ],
)
def test_one_wrong_token_is_caught(tiny, monkeypatch, operation, method, family):
    backend = backends.load_backends(CPU)[0][operation][0]
    right = getattr(backend.kernel, method)

    def wrong(*given, **options):
        out = right(*given, **options)
        out.view(-1, out.shape[-1])[-1] *= 1.02
        return out

    uses = frozenset(use for use in whole_stage(tiny(family)).shapes.uses if use.operation is operation)
    assert try_backends(CPU, Precision("float32"), uses) == {backend.name: None}
    monkeypatch.setattr(backend.kernel, method, wrong)
    assert "differs" in try_backends(CPU, Precision("float32"), uses)[backend.name]


@pytest.mark.parametrize("options", [("float32", None), ("bfloat16", None), ("float32", "int8")], ids=str)
def test_kernels_that_are_right_are_kept(options):
    for name, count in ((SMOL, 6), ("EleutherAI/pythia-70m", 4)):
        config = load_config(find_description(name, None), False)
        _, layers = find_trunk(skeleton(config, False))
        uses = frozenset(expected_uses(config, layers, range(len(layers)), WHOLE))
        verdicts = try_backends(CPU, Precision(*options), Shapes(config.vocab_size, uses).uses)
        assert list(verdicts.values()) == [None] * count


@pytest.mark.parametrize("options", [("bfloat16", None), ("float32", "int8")], ids=str)
def test_a_gate_with_a_single_output_does_not_get_a_right_kernel_replaced(options):
    """As the shared expert of Qwen's mixtures has."""
    uses = frozenset(Use(Operation.LINEAR, MatrixShape(1, width)) for width in (512, 2048, 3584))
    assert list(try_backends(CPU, Precision(*options), uses).values()) == [None]


@pytest.mark.long
def test_a_cpu_on_which_numba_does_not_work_runs_the_plain_kernels(embedded, tiny, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    said = run(embedded, tiny(), env={"PYTHONPATH": str(tmp_path / "broken")})
    assert "Numba does not work here: Numba needs an older NumPy" in said


@pytest.mark.parametrize(
    ("major", "hip", "compiler", "plain", "precision"),
    [
        (9, None, True, None, "bfloat16"),
        (7, None, True, "from the A100 on", "float16"),
        (9, "6.4", True, "from the A100 on", "bfloat16"),
        (9, None, False, "Install gcc", "bfloat16"),
    ],
    ids=["H100", "T4", "ROCm", "no gcc"],
)
def test_each_card_gets_kernels_and_a_precision_that_it_can_run(
    monkeypatch, major, hip, compiler, plain, precision
):
    card = SimpleNamespace(major=major, minor=0, uuid="a", name="this card")
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_properties": card,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("shutil.which", lambda _: compiler)
    monkeypatch.setattr("pathlib.Path.exists", lambda _: True)
    device = devices.open_device("auto", torch.get_num_threads())
    assert device.ruled_out == set(Operation if plain else ())
    assert plain in device.why_plain if plain else not device.why_plain
    assert EngineOptions().precision(device.kind, "bfloat16", device.capability).dtype == precision
