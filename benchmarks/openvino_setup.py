"""OpenVINO GenAI in an environment of its own, since its exporter pins an older transformers."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("OPENVINO_PEER_HOME", ".venv-openvino")).absolute()
PYTHON = str(HOME / "bin/python")
_CONSTRAINTS = str(Path(__file__).parent.parent / "constraints.txt")


def _pip(*arguments: str) -> None:
    subprocess.run([PYTHON, "-m", "pip", "--quiet", *arguments], check=True)


def exported(folder: Path, weights: str) -> Path:
    """The model in OpenVINO's format, with fp32, int8 or int4 weights."""
    if not (HOME / "bin/optimum-cli").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
        _pip("install", "-r", _CONSTRAINTS)
        _pip("install", "-c", _CONSTRAINTS, "openvino-genai", "optimum-intel[openvino]", "nncf")
        _pip("uninstall", "--yes", "torchvision", "openvino-telemetry")
    target = HOME / "models" / f"{folder.name}-{weights}"
    if not (target / "openvino_detokenizer.xml").exists():
        export = ["export", "openvino", "--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.run(
            [HOME / "bin/optimum-cli", *export, "--model", folder, target], check=True, stdout=sys.stderr
        )
    return target
