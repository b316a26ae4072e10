"""One job through OpenVINO GenAI's continuous batching. Prints the seconds that it took, and the tokens generated."""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import openvino_genai as genai

rows, settings = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines())), json.loads(sys.argv[2])
prefixes = defaultdict(list)
for row in rows:
    prefixes[row["prompt"][:400]].append(row["prompt"])
shared = [os.path.commonprefix(texts) for texts in prefixes.values() if len(texts) > 1]  # noqa: RUF071

scheduling = genai.SchedulerConfig()
scheduling.max_num_batched_tokens = settings["batch"]
scheduling.cache_size = 4  # GB
scheduling.enable_prefix_caching = bool(shared)
properties = {"INFERENCE_NUM_THREADS": settings["threads"]}
if settings["exact"]:
    properties |= {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
pipeline = genai.ContinuousBatchingPipeline(settings["folder"], scheduling, "CPU", properties)


def generate(prompts: list[str], lengths: list[int]) -> int:
    tokenizer = pipeline.get_tokenizer()
    configs = [genai.GenerationConfig(max_new_tokens=length, ignore_eos=True) for length in lengths]
    results = pipeline.generate([tokenizer.encode(prompt).input_ids for prompt in prompts], configs)
    tokenizer.decode(generated := [result.m_generation_ids[0] for result in results])
    return sum(map(len, generated))


generate(["warm up"], [2])
began = time.perf_counter()
if shared:  # rows that start together would each compute the prefix
    generate(shared, [1] * len(shared))
rows.sort(key=lambda row: -row["max_tokens"])  # so that it does not end on a thin batch
tokens = generate([row["prompt"] for row in rows], [row["max_tokens"] for row in rows])
print(json.dumps([time.perf_counter() - began, tokens]))
