"""A prompt and its label have the tokens that transformers gives the whole text, as the model would write it."""

import shutil

import pytest
import transformers

from batchline.engine.options import EngineOptions
from batchline.engine.prompts.input_processor import InputProcessor
from tests.support.ranks import SMOL, checkpoint
from tests.support.requests import for_labels, request_of

ASK = [{"role": "user", "content": "Q"}]
TOKENS = ["<|user|>", "<|bot|>", "<|end|>", "<|start|>", "<|message|>", "<|return|>", "<|text|>"]


def template(prompt="", answer="{{ m.content }}<|end|>", beside=""):
    turn = f"{{% if m.role == 'user' %}}<|user|>{{{{ m.content }}}}{{% else %}}<|bot|>{answer}{{% endif %}}"
    return (
        f"{{# {beside} #}}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|bot|>{prompt}{{% endif %}}"
    )


def switched(on, off):
    return f"{{{{ {off!r} if enable_thinking is false else {on!r} }}}}"


SHOWN = "{% if m.reasoning_content %}((({{ m.reasoning_content }})))\n{% endif %}{{ m.content }}<|end|>"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# Templates in the manner of published families, each with what follows the question when the answer is "card".
TURNS = {
    "always opens": (template("<think>\n", beside="</think>"), "<|bot|><think>\n\n</think>\n\ncard<|end|>"),
    "opens in its answers too": (
        template("<think>\n", "<think>\n{{ m.content }}<|end|>"),
        "<|bot|><think>\n\n</think>\n\ncard<|end|>",
    ),
    "other tags": (
        template("<a:thought>", beside="</a:thought>"),
        "<|bot|><a:thought></a:thought>card<|end|>",
    ),
    "shows its marks": (template("(((", SHOWN), "<|bot|>((()))\ncard<|end|>"),
    "unknown marks": (template("Let me see: "), "<|bot|>card<|end|>"),
    "unknown marks, and a switch": (template(switched("((", "(())")), "<|bot|>(())card<|end|>"),
    "closes with no blank line": (
        template(switched("<think>\n", "<think>\n</think>")),
        "<|bot|><think>\n</think>\n\ncard<|end|>",
    ),
    "marks its answer": (
        template("<|START_THINKING|><|END_THINKING|>", "<|text|>{{ m.content }}<|end|>"),
        "<|bot|><|START_THINKING|><|END_THINKING|><|text|>card<|end|>",
    ),
    "channels": (HARMONY, "<|end|><|start|>assistant<|channel|>final<|message|>card<|return|>"),
    "the next turn ends it": (template(answer="\n{{ m.content }}"), "<|bot|>\ncard<|user|>"),
    "a line ends it": (template(answer=" {{ m.content }}\n<|end|>\n"), "<|bot|> card\n<|end|>"),
}


@pytest.fixture(scope="module")
def smol():
    return InputProcessor(SMOL, checkpoint(SMOL).folder, EngineOptions())


def tokens_of(processor, request):
    [[prompt]] = processor.prepare([for_labels(request, ["card", "transfer"])])
    return [*prompt.tokens, *prompt.decoding()._tree.spellings["card"]]


def with_template(tiny, folder, text):
    shutil.copy(tiny(vocab_size=500) / "config.json", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = text
    tokenizer.save_pretrained(folder)
    return InputProcessor("m", folder, EngineOptions()), tokenizer


@pytest.mark.parametrize("kind", TURNS)
def test_label_stands_where_an_answer_would_and_ends_as_a_turn_does(tiny, tmp_path, kind):
    text, expected = TURNS[kind]
    processor, tokenizer = with_template(tiny, tmp_path, text)
    tokens = tokens_of(processor, request_of(messages=ASK))
    whole = tokenizer.decode(tokens)
    assert whole.partition("Q")[2] == expected
    assert tokens == tokenizer.encode(whole, add_special_tokens=False)


def test_thinking_that_a_row_opens_itself_is_closed_and_a_begun_answer_takes_a_space(tiny, tmp_path):
    processor, tokenizer = with_template(tiny, tmp_path, template(beside="</think>"))

    def begun(content):
        options = {"continue_final_message": True, "add_generation_prompt": False}
        return request_of(
            messages=[*ASK, {"role": "assistant", "content": content}], template_options=options
        )

    for request, expected in (
        (request_of(prompts=["Q<think>\n"]), "<think>\n\n</think>\n\ncard"),
        (request_of(prompts=["Q<think> is a tag. Topic:"]), "<think> is a tag. Topic: card"),
        (begun("<think>\nHm."), "<|bot|><think>\nHm.\n</think>\n\ncard<|end|>"),
        (begun("It is about"), "<|bot|>It is about card<|end|>"),
    ):
        assert tokenizer.decode(tokens_of(processor, request)).partition("Q")[2] == expected


SPACED = [
    "Topic:",
    "Topic =",
    "classé",
    "Тема",
    "주제",
    "विषय है",
    "الموضوع؟",
    "A ->",
    "A →",
    "1.",
    "-",
    "5%",
    "👉",
]
SPACED += ['"Lost it"', "**Topic:**", "[Topic]", "A…", "A —"]
UNSPACED = [
    "Topic: ",
    "Topic:  ",
    "Topic:\n",
    "主题是",
    "主题\uff1a",
    "トピック",
    "หัวข้อ",
    "Topic (",
    'Topic: "',
    "A “",
]
UNSPACED += ['{"topic":"', "Topic: **", "topic=", "topics/", "Tag: #", "<topic>", "<|im_start|>"]


@pytest.mark.parametrize("prompt", SPACED + UNSPACED)
def test_label_gets_a_space_where_a_text_would_have_one(smol, prompt):
    whole = f"{prompt} card" if prompt in SPACED else f"{prompt}card"
    assert tokens_of(smol, request_of(prompts=[prompt])) == smol.tokenizer.inner.encode(whole)
