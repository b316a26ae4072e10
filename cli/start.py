"""The entry point."""

import gc


def main() -> None:
    # Importing makes many objects and no garbage. Scanning them would be a fifth of a short command's time.
    gc.disable()
    from .main import main as commands

    gc.freeze()
    gc.enable()
    commands()
