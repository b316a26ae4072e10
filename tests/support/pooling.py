"""Tiny classifiers and embedding models with random weights."""

import numpy as np
import torch
import transformers

from batchline.engine.requests import numbers_of

from .tiny import VOCABULARY, make_tokenizer

GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MODERNBERT = {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 1}


def save_pooling_model(folder, kind, auto=transformers.AutoModelForSequenceClassification, **changes):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1, "num_labels": 3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | ids | {"initializer_range": 0.3} | changes)
    auto.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager").eval().requires_grad_(False)


def vectors_of(result):
    return np.array([numbers_of(vector) for vector in result["embeddings"]])
