"""Requests from flat keywords, each of which goes to whichever part of the request has a field of that name."""

from dataclasses import fields, is_dataclass, replace

from batchline.engine.requests import Request
from batchline.engine.requests.tasks import ScoreLabels


def request_of(**values):
    """request_of(prompts=["a"], max_tokens=3), or request_of(prompts=["a"], task=Embed())."""
    return changed(Request(), **values)


def changed(request, **values):
    request = _taking(request, values)
    assert not values, f"no part of the request has {list(values)}"
    return request


def for_labels(request, labels, prunes=False):
    task = ScoreLabels(labels, prunes)
    return Request(request.input.without_thinking(), task=task, scheduling=request.scheduling)


def _taking(part, values):
    own = {one.name: values.pop(one.name, getattr(part, one.name)) for one in fields(part)}
    return replace(
        part, **{name: _taking(one, values) if is_dataclass(one) else one for name, one in own.items()}
    )
