"""Run a job of phases to its end with made-up answers."""

from tests.support.answering import Answerer, plan


def prompt_of(request):
    return request.input.messages[-1]["content"] if request.input.messages else request.input.prompts[0]


def shout(request):
    return prompt_of(request).upper()


def work(site, text=shout, fail=lambda request: False):
    """Plan and answer until neither has anything to do. Returns every request that was computed."""
    answerer, seen = Answerer(site.backend), []
    while True:
        plan(site.backend)
        if (requests := answerer.claim()) is None:
            return seen
        answerer.answer(requests, text, fail)
        seen += requests + answerer.drain(text=text, fail=fail)


def submit(site, rows, *phases, **options):
    return site.submit(rows, **{"model": "m", "phases": list(phases)} | options)
