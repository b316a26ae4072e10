"""Gemma 4's small models, whose layers take more from earlier in the model than its activations."""

from typing import Any


def embeds_for_each_layer(config: Any) -> bool:
    """Then every stage looks up the step's tokens for itself, and so holds the embeddings."""
    return bool(getattr(config, "hidden_size_per_layer_input", 0))


def key_owner(config: Any, layer: int) -> int:
    """The layer whose keys and values this one attends to. Its last layers use those of the last before them."""
    own = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", 0) or 0)
    if layer < own:
        return layer
    return max(other for other in range(own) if config.layer_types[other] == config.layer_types[layer])


def last_cut(config: Any) -> int:
    """The last layer that a stage may start at. Layers that share keys stay in one stage."""
    layers = range(config.num_hidden_layers)
    return min(
        (key_owner(config, layer) for layer in layers if key_owner(config, layer) != layer),
        default=layers[-1],
    )
