"""Images, and tiny checkpoints that see them."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from .published import make_wrapped
from .tiny import make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\n{% endfor %}[assistant]"
)


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def image_part(content):
    return {"type": "image_url", "image_url": {"url": data_url(content)}}


def make_seeing(folder, kind):
    """With its processor, as its family's are published."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.pad_token = "</s>"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    token = tokenizer.convert_tokens_to_ids("<image>")
    if kind == "idefics3":
        make_wrapped(folder, kind, image_token_id=token, scale_factor=2)
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    else:
        make_wrapped(folder, kind, image_token_index=token)
        images = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
        )
        processor = transformers.LlavaProcessor(
            images, tokenizer, 4, "default", num_additional_image_tokens=1
        )
    processor.chat_template = TEMPLATE
    processor.save_pretrained(folder)
    return folder


@torch.inference_mode()
def assert_as_transformers(folder, rows, results):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for pieces, result in zip(rows, results, strict=True):
        parts = [
            {"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in pieces
        ]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        images = [Image.open(io.BytesIO(one)) for one in pieces if isinstance(one, bytes)]
        inputs = processor(
            text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )
        settings = {
            "do_sample": False,
            "eos_token_id": None,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        expected = model.generate(**inputs, max_new_tokens=5, **settings)
        [choice] = result["choices"]
        assert result["prompt_tokens"] == inputs["input_ids"].shape[1]
        assert choice["token_ids"] == expected.sequences[0, -5:].tolist()
        logprobs = torch.cat(expected.logits).log_softmax(1).amax(1).tolist()
        assert [token["logprob"] for token in choice["tokens"]] == pytest.approx(logprobs, abs=1e-3)
