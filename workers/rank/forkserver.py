"""The standby process. It imports torch once and forks each rank, so that no rank waits for that import."""

import gc
import json
import os
import select
import signal
import socket
import threading
import warnings
from contextlib import suppress
from importlib import import_module

WARM = (
    f"{__package__}.main",
    "transformers.modeling_utils",
    "transformers.tokenization_utils_tokenizers",
)


def main() -> None:
    """Each request from the worker, on standard input, brings the two pipes of a new rank."""
    worker = socket.socket(fileno=0)
    threading.Thread(target=_end_with, args=[worker], daemon=True).start()
    gc.disable()  # the imports make a million objects and no garbage, and scanning them takes a second
    for name in WARM:
        import_module(name)
    gc.freeze()
    gc.enable()
    # Nothing here has used a thread pool or a GPU, and the threads that do exist hold no lock.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    held: set[int] = set()
    while pipes := socket.recv_fds(worker, 1, 2)[1]:
        commands, events = pipes
        if not (pid := os.fork()):
            try:
                os.dup2(commands, 0)
                os.dup2(events, 1)
                for descriptor in (*held, *pipes):
                    os.close(descriptor)
                import_module(WARM[0]).main()
            finally:
                os._exit(1)
        os.close(commands)
        held.add(events)
        threading.Thread(target=_report_exit, args=[pid, events, held], daemon=True).start()


def _end_with(worker: socket.socket) -> None:
    poller = select.poll()
    poller.register(worker, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _report_exit(pid: int, events: int, held: set[int]) -> None:
    """Only a parent can learn how a process ended."""
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    cause = (
        f"exited with code {code}"
        if code >= 0
        else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    )
    event = {"event": "exited", "cause": cause, "killed": code == -signal.SIGKILL}
    with suppress(BrokenPipeError):
        os.write(events, f"\n{json.dumps(event)}\n".encode())  # the rank may have died in mid-line
    held.remove(events)
    os.close(events)


if __name__ == "__main__":
    main()
