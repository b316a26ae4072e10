"""OpenVINO GenAI in an environment of its own, since its exporter pins an older transformers."""

import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchline-benchmarks")
_ENVIRONMENT = CACHE / "openvino"
PYTHON = str(_ENVIRONMENT / "bin/python")
_CONSTRAINTS = str(Path(__file__).parents[2] / "constraints.txt")


def _pip(*arguments: str) -> None:
    subprocess.run([PYTHON, "-m", "pip", "--quiet", *arguments], check=True)


def _install() -> None:
    installed = _ENVIRONMENT / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        _pip("install", "-r", _CONSTRAINTS)
        _pip("install", "-c", _CONSTRAINTS, "openvino-genai", "optimum-intel[openvino]", "nncf")
        # The first does not import beside torch's CPU build. Without the second, OpenVINO reports to nobody.
        _pip("uninstall", "--yes", "torchvision", "openvino-telemetry")
        installed.touch()


def exported(folder: Path, weights: str) -> Path:
    """Convert a checkpoint to OpenVINO's format, with fp32 or int8 weights, unless that has been done."""
    _install()
    target = CACHE / "models" / f"{folder.name}-{weights}"
    if not (target / "openvino_detokenizer.xml").exists():  # which is written last
        export = ["export", "openvino", "--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.run([_ENVIRONMENT / "bin/optimum-cli", *export, "--model", folder, target], check=True)
    return target


def version() -> str:
    code = "from importlib.metadata import version; print(version('openvino-genai'))"
    return subprocess.check_output([PYTHON, "-c", code], text=True).strip()
