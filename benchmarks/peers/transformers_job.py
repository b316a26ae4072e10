"""One job through transformers' `generate`. Prints the seconds that it took, and the tokens that were asked for."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

rows, settings = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines())), json.loads(sys.argv[2])
torch.set_num_threads(settings["threads"])
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(settings["folder"], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(settings["folder"], dtype=torch.float32)
model.generate(**tokenizer(["warm up"], return_tensors="pt"), max_new_tokens=2)

began = time.perf_counter()
rows.sort(key=lambda row: (row["max_tokens"], len(row["prompt"])))  # like lengths together waste the least
for start in range(0, len(rows), settings["batch"]):
    batch = rows[start : start + settings["batch"]]
    inputs = tokenizer([row["prompt"] for row in batch], padding=True, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=batch[-1]["max_tokens"], do_sample=False, eos_token_id=None
    )
    tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
print(json.dumps([time.perf_counter() - began, sum(row["max_tokens"] for row in rows)]))
