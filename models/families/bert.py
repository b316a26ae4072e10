"""Recognise the encoder layer that BERT, RoBERTa, XLM-R, CamemBERT, ELECTRA and DistilBERT share."""

from typing import Any, NamedTuple

from torch import nn
from transformers.activations import GELUActivation


class BertParts(NamedTuple):
    """Hold the modules of a layer that computes x = LayerNorm(x + block(x)), for attention and then for an MLP."""

    attention: Any
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    activation: nn.Module
    down: nn.Linear
    mlp_norm: nn.LayerNorm


_BERT = """
    attention.self attention.self.query attention.self.key attention.self.value attention.output.dense
    attention.output.LayerNorm intermediate.dense intermediate.intermediate_act_fn output.dense output.LayerNorm
"""
_DISTILBERT = """
    attention attention.q_lin attention.k_lin attention.v_lin attention.out_lin
    sa_layer_norm ffn.lin1 ffn.activation ffn.lin2 output_layer_norm
"""
# Where each class of layer keeps its parts, in their order.
_NAMES = {
    **dict.fromkeys(
        ["BertLayer", "RobertaLayer", "XLMRobertaLayer", "CamembertLayer", "ElectraLayer"], _BERT
    ),
    "TransformerBlock": _DISTILBERT,
}


def bert_parts(layer: nn.Module) -> BertParts | None:
    """Find a layer's parts, if it is of this kind, attends in both directions and has the exact GELU."""
    kind = type(layer)
    modules: dict[str, Any] = dict(layer.named_modules())
    names = _NAMES.get(kind.__name__, "").split()
    if not (names and kind.__module__.startswith("transformers.") and modules.keys() >= set(names)):
        return None
    parts = BertParts(*(modules[name] for name in names))
    return parts if type(parts.activation) is GELUActivation and not parts.attention.is_causal else None
