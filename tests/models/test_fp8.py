"""FP8 arithmetic is part of a job's precision, and means the same on every device."""

import json

import pytest
import torch

from batchline.engine.options import EngineOptions
from batchline.models.checkpoints.quantisation import states_fp8_activations
from batchline.models.errors import WorkerLacks
from batchline.models.hardware.devices import Device
from batchline.models.kernels.backends import open_kernels
from batchline.models.operations import Operation
from batchline.models.precision import Precision
from batchline.models.step import Step
from tests.support.kernels import whole_stage
from tests.support.ranks import SMOL, checkpoint
from tests.support.reference import reference_model

PROMPT = list(range(5, 20))


def rounded(rows):
    scales = rows.abs().amax(-1, keepdim=True) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def test_quantize_fp8_rounds_each_layers_weights_by_output_and_their_inputs_by_token(tiny):
    folder = tiny("llama", num_hidden_layers=1)
    model = type(reference_model(folder)).from_pretrained(folder).requires_grad_(False)
    exact = model(torch.tensor([PROMPT])).logits[0]
    for linear in (one for one in model.model.layers.modules() if isinstance(one, torch.nn.Linear)):
        linear.weight.copy_(rounded(linear.weight))
        linear.register_forward_pre_hook(lambda _, given: rounded(given[0]))
    expected = model(torch.tensor([PROMPT])).logits[0]
    stage = whole_stage(folder, quantize="fp8")
    found = stage.logits(stage.forward(Step.pack(PROMPT, [[0, 15]], [0], range(15)), None))
    assert (found - expected).norm() < 0.05 * (exact - expected).norm()
    assert {one.name for use, one in stage.kernels.made.items() if use.operation is Operation.LINEAR} == {
        "plain linear"
    }


@pytest.mark.long
def test_a_real_model_stays_on_the_paged_path_though_fp8_makes_much_of_a_last_digit():
    """SmolLM2's last layer turns a last digit of its sixth token into another vector altogether."""
    stage = whole_stage(checkpoint(SMOL).folder, quantize="fp8")
    stage.prove(16)
    assert len(stage.kernels.attentions) == 30


@pytest.mark.parametrize(
    ("options", "capability", "name"),
    [
        ({}, 90, "bfloat16+fp8 activations"),
        ({"dtype": "fastest"}, 89, "bfloat16+fp8 activations"),
        ({}, 80, "bfloat16"),
        ({"dtype": "bfloat16"}, 90, "bfloat16"),
        ({"dtype": "float16", "quantize": "fp8", "kv_cache_dtype": "fp8"}, 90, "float16+fp8+fp8 KV cache"),
    ],
)
def test_an_fp8_checkpoint_is_multiplied_in_fp8_where_the_card_can_unless_a_type_is_stated(
    options, capability, name
):
    own = EngineOptions(**options)
    assert own.describe(own.precision("cuda", "bfloat16", capability, fp8=True)) == name


@pytest.mark.parametrize("activations", [None, {"type": "float", "num_bits": 8}])
def test_a_checkpoint_that_quantised_only_its_weights_keeps_its_activations(tmp_path, activations):
    group = {"weights": {"type": "float", "num_bits": 8}, "input_activations": activations}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": group},
    }
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    assert states_fp8_activations(tmp_path) == bool(activations)


@pytest.mark.parametrize(
    "precision", [Precision("bfloat16", "fp8"), Precision("bfloat16", fp8_kv_cache=True)]
)
def test_a_card_without_fp8_refuses_it(precision):
    with pytest.raises(WorkerLacks, match="FP8 needs"):
        open_kernels(Device("cuda", torch.device("meta"), capability=80).with_plain(Operation), precision)
