"""Find the tokens of a label, as the model would write it after its prompt."""

from functools import lru_cache

from ....models.text.tokenizer import Tokenizer
from ...replies.thinking import Marks
from ...requests import Refusal, Request
from ...requests.tasks import ScoreLabels
from ..generate import MAX_DEPTH
from .framing import AnswerFrame, Ending
from .search import LabelTree, Node
from .spacing import last_tag, takes_space

PARAM = "candidate_labels"


class LabelSpeller:
    """Make one model's trees of labels. Most rows of a job have the same labels, and so share one."""

    def __init__(self, name: str, tokenizer: Tokenizer, has_encoder: bool, marks: Marks | None) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._has_encoder = has_encoder
        self._frame = AnswerFrame(tokenizer, marks)
        self._tree = lru_cache(maxsize=64)(self._make_tree)

    def up_to_label(self, request: Request, text: str) -> str:
        """Carry the text of a prompt on to where its label starts. A row with no labels keeps its text."""
        return self._frame.up_to_answer(request.input, text) if self._continues(request) else text

    def to_tokenise(self, request: Request, text: str) -> str:
        """Take the last space off such a text, since tokenizers join a space to the word that follows it."""
        return text.removesuffix(" ") if self._continues(request) else text

    def tree(self, request: Request, task: ScoreLabels, text: str | None) -> LabelTree:
        """Spell a row's labels. `text` is from `up_to_label`, or None for a prompt of tokens. Raises a Refusal."""
        labels = tuple(task.labels)
        if self._has_encoder:
            return self._tree(labels, "", False, Ending("", self._tokenizer.inner.eos_token_id))
        text = text or ""
        is_chat = request.input.messages is not None
        is_users_text = not is_chat or bool(request.input.template_options.get("continue_final_message"))
        spaced = text.endswith(" ") or (is_users_text and takes_space(text))
        ending = self._frame.ending(request.input) if is_chat else Ending()
        return self._tree(labels, last_tag(text.removesuffix(" ")), spaced, ending)

    def _continues(self, request: Request) -> bool:
        """Tell whether labels go on from the row's prompt. An encoder's prompt is a text of its own."""
        return isinstance(request.task, ScoreLabels) and not self._has_encoder

    def _make_tree(self, labels: tuple[str, ...], tag: str, spaced: bool, ending: Ending) -> LabelTree:
        label_of: dict[Node, str] = {}
        for label in labels:
            try:
                text = self._tokenizer.controls.shield(label) + ending.text
            except ValueError as error:
                raise Refusal(f"{error}.", PARAM) from None
            own = self._tokens(tag, f" {text}" if spaced and not label[0].isspace() else text)
            tokens = (*own, *(() if ending.token is None else [ending.token]))
            if not 0 < len(tokens) <= MAX_DEPTH:
                problem = f"the label {label[:60]!r} has {len(tokens):,} tokens"
                problem += f", and may have 1 to {MAX_DEPTH}"
                raise Refusal(f"{problem}. Give it a short name, and explain that in the prompt.", PARAM)
            if (other := label_of.setdefault(tokens, label)) != label:
                problem = f"the labels {other[:60]!r} and {label[:60]!r} are the same tokens to {self._name}"
                raise Refusal(f"{problem}. Rename one.", PARAM)
        return LabelTree({label: tokens for tokens, label in label_of.items()})

    def _tokens(self, tag: str, text: str) -> list[int]:
        """Tokenise a text as it is after the tag that its prompt ends with, or else after a line break.

        Some tokenizers start every text with a space, and some start one after each control token too.
        """
        for before in () if self._has_encoder else filter(None, (tag, "\n")):
            lead, whole = self._tokenizer.encode([before, before + text], add_special_tokens=False)
            if whole[: len(lead)] == lead:
                return whole[len(lead) :]
        return self._tokenizer.encode([text], add_special_tokens=False)[0]
