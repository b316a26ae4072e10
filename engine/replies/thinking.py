"""The marks that models put round their thinking."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Marks:
    """How one family's thinking starts and ends."""

    opener: str
    closer: str

    def split(self, text: str, begun: bool) -> tuple[str | None, str]:
        """A reply's thinking, if it has any, and its answer. `begun` says that the prompt ends inside the thinking."""
        if not begun:
            if not text.lstrip().startswith(self.opener):
                return None, text
            text = text.partition(self.opener)[2]
        thinking, _, answer = text.partition(self.closer)
        return thinking.strip(), answer.lstrip("\n")


THINK = Marks("<think>", "</think>")  # Qwen, DeepSeek, GLM and most others
HARMONY = Marks("<|channel|>analysis<|message|>", "<|end|>")  # gpt-oss
# Each by a text that only the chat templates or the vocabularies of its families hold.
KNOWN_MARKS = {
    "<|channel|>": HARMONY,
    "<channel|>": Marks("<|channel>thought\n", "<channel|>"),  # Gemma 4
    "[/THINK]": Marks("[THINK]", "[/THINK]"),  # Mistral
    "</seed:think>": Marks("<seed:think>", "</seed:think>"),
    "</think>": THINK,
    "<think>": THINK,
}
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# In tokens, for a model whose chat template knows no reasoning_effort. A higher effort has no limit.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
