"""Everything that a program may rely on, as one line of text for each fact."""

import inspect

import click

from batchline import jobs
from batchline.cli.main import main
from tests.support.serving import Api


def describe_surface(site):
    return {
        *_commands(main, "batchline"),
        *_python(site),
        *_fields(site),
        *_http(site),
    }


def _commands(command, name):
    yield f"command {name}"
    context = click.Context(command)
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    for place, argument in enumerate(arguments):
        yield f"argument {name} {place} nargs={argument.nargs}"
    for option in command.params:
        if isinstance(option, click.Option):
            yield from _option(option, name)
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from _commands(command.get_command(context, child), f"{name} {child}")


def _option(option, command):
    for flag in option.opts + option.secondary_opts:
        takes = "nothing" if option.is_flag else "values" if option.multiple else "a value"
        yield f"flag {command} {flag} takes {takes}"
    flag = option.opts[-1]
    if option.envvar:
        yield f"variable {command} {flag} {option.envvar}"
    if isinstance(option.default, str | int | float) and option.default:
        yield f"default {command} {flag} {option.default}"
    for choice in getattr(option.type, "choices", ()):
        yield f"choice {command} {flag} {choice}"


def _python(site):
    for name in jobs.__all__:
        for base in getattr(jobs, name).__mro__[:-1]:
            yield f"class {name} is a {base.__name__}"
    for name, method in inspect.getmembers(jobs.Client, inspect.isfunction):
        if name.startswith("_") and name != "__init__":
            continue
        for place, one in enumerate(inspect.signature(method).parameters.values()):
            position = "by name" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else f"at {place}"
            default = "" if one.default is one.empty else f" = {one.default!r}"
            yield f"method {name}({one.name} {position}{default})"
    for name, field in type(site.backend.settings).model_fields.items():
        yield f"setting {name} = {field.default}"


def _keys(value, path):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"field {path}.{name}"
            yield from _keys(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, f"{path}[]")


def _fields(site):
    """Of what `--json` prints, and of the job options that `Client` takes by name."""
    options = {
        **{"model": "m", "revision": "main", "seed": 1, "set": {}, "default": {}, "template": "{{ a }}"},
        **{"system": "", "encoding": "utf-8", "strict": True, "queue": "unserved", "priority": 1},
        **{"reuse": True, "max_failed": "5%", "profile": "trace"},
    }
    path = site.file([{"a": "b"}])
    job = site.client.submit(path, output=site.folder / "out.jsonl", **options)
    yield from (f"job option {name}" for name in options)
    yield from _keys(site.client.status(job), "status")
    site.client.add_schedule("nightly", site.folder / "none", cron="@daily")
    site.client.run_schedule("nightly")
    yield from _keys(site.client.schedules(), "schedules")
    site.worker()
    site.await_idle()
    yield from _keys(site.client.workers(), "workers")


def _http(site):
    api = Api(site)
    for path, methods in api.call("GET", "/openapi.json")[1]["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path}"
            for parameter in route.get("parameters", ()):
                yield f"route {method.upper()} {path} takes {parameter['name']}"
            for body in route.get("requestBody", {}).get("content", {}).values():
                for name in body["schema"]["properties"]:
                    yield f"route {method.upper()} {path} takes {name}"
    for name in api.metrics():
        yield f"metric {name}"
