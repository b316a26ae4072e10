"""Changing the product from outside. Each of these raises if the name that it is to change is gone."""

import json
import os
import signal

FAULTS = json.loads(os.environ["FAULTS"])


def replace(owner, name, value):
    getattr(owner, name)
    setattr(owner, name, value)


def before(owner, name):
    """Decorates a function that is to run before each call of another, with the same arguments."""
    original = getattr(owner, name)

    def install(action):
        def both(*arguments, **options):
            action(*arguments, **options)
            return original(*arguments, **options)

        setattr(owner, name, both)

    return install


def note(*lines):
    """Add to the file that the key "log" names, where a test can see what ran and which faults landed."""
    with open(FAULTS.get("log", os.devnull), "a") as log:
        log.write("".join(f"{line}\n" for line in lines))


def die():
    os.kill(os.getpid(), signal.SIGKILL)
