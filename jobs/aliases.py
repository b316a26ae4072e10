"""From the name that a row gives to the model that a worker loads."""

import os

TOGETHER = {
    "gpt-j-6b": "EleutherAI/gpt-j-6b",
    "gpt-neox-20b": "EleutherAI/gpt-neox-20b",
    "opt-66b": "facebook/opt-66b",
    "bloom": "bigscience/bloom",
    "t5-11b": "google-t5/t5-11b",
    "t0pp": "bigscience/T0pp",
    "ul2": "google/ul2",
}


def resolve_model(name: str, aliases: dict[str, str]) -> str:
    """A hub name, or a folder as an absolute path, so that it does not depend on where a worker was started."""
    name = aliases.get(name, name)
    if name.startswith(("/", ".", "~")) or os.path.isdir(name):
        return os.path.abspath(os.path.expanduser(name))
    return TOGETHER.get(name.lower().replace("_", "-").removesuffix("-new"), name)
