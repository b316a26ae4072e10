"""Refuse, before a job is made, questions that no row could answer. It loads neither torch nor transformers."""

from contextlib import suppress

from ...engine.grammars.validation import describe, output_check
from ...engine.requests import Refusal
from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import JobOptions
from ...models.checkpoints.contents import embeds
from ...models.checkpoints.files import find_description
from ...models.errors import ModelError
from ...storage.errors import Refused


def check_questions(options: JobOptions, aliases: dict[str, str]) -> JobOptions:
    """Return the options to submit. If their model or their cascade's makes embeddings, it is now their embedder."""
    options = _with_embedder(options, aliases)
    for own in options.asking:
        _check_schemas(own)
        _check_labels(own, aliases)
    return options


def _with_embedder(options: JobOptions, aliases: dict[str, str]) -> JobOptions:
    """Find out from the models' files. A model whose files cannot be had here counts as one that generates."""

    def is_embedder(name: str, revision: str | None) -> bool:
        resolved = resolve_model(name, aliases)
        if options.embedder and resolved == resolve_model(options.embedder, aliases):
            return True
        with suppress(ModelError):
            return embeds(find_description(resolved, revision))
        return False

    for own in options.asking if options.phases else ():
        if own.label_sets and own.model and is_embedder(own.model, own.revision):
            advice = "Label the table in a job of its own, and give this one job:NAME as its input."
            raise Refused(
                f"{own.model} makes embeddings, so it cannot give labels in a job of phases. {advice}"
            )
    for name in filter(None, (options.model, options.cascade)) if options.asked else ():
        if is_embedder(name, options.revision):
            if options.embedder and resolve_model(options.embedder, aliases) != resolve_model(name, aliases):
                raise Refused(
                    f"{name} makes embeddings itself, and a job has one embedder. Leave --embedder out."
                )
            return JobOptions.checked(options.stored() | {"embedder": name})
    return options


def _check_schemas(options: JobOptions) -> None:
    for name, question in options.questions.items():
        try:
            if question.json_schema is not None:
                output_check(describe(("json", question.json_schema)))
        except Refusal as refusal:
            raise Refused(f"the question {name}: {refusal}") from None


def _check_labels(options: JobOptions, aliases: dict[str, str]) -> None:
    """Refuse labels that are the same tokens. Without a model's tokenizer.json, that is left to its workers."""
    scoring = [model for model in options.models if model != options.embedder]
    for model in scoring if options.label_sets else ():
        with suppress(ModelError):
            path = find_description(resolve_model(model, aliases), options.revision) / "tokenizer.json"
            if path.exists():
                for labels in options.label_sets.values():
                    _refuse_alike(model, str(path), labels)


def _refuse_alike(model: str, path: str, labels: list[str]) -> None:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # it has no errors of its own
        raise ModelError(str(error)) from None
    tokenizer.no_truncation()
    label_of: dict[tuple[int, ...], str] = {}
    for label in labels:
        tokens = tuple(tokenizer.encode(label, add_special_tokens=False).ids)
        if (other := label_of.setdefault(tokens, label)) != label:
            raise Refused(
                f"the labels {other[:60]!r} and {label[:60]!r} are the same tokens to {model}. Rename one."
            )
