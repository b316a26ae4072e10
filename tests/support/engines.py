"""The commands of real OpenAI-compatible servers, for --engine-command."""

import json
import shlex
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from safetensors.torch import load_file

from batchline.workers.remote.options import RemoteOptions
from batchline.workers.remote.server_process import ServerProcess

from .servers import program, until

TRANSFORMERS_SERVE = (
    f"{shlex.quote(str(Path(sys.executable).with_name('transformers')))} serve {{model}} "
    "--host 127.0.0.1 --port {port} --device cpu --dtype float32"
)
_NAMES = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"},
    **{"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"},
}


def llama_server(*flags):
    return shlex.join(
        [str(program("llama-server")), "--port", "{port}", "--model", "{model}", *map(str, flags)]
    )


def as_gguf(folder, path):
    """A Llama in llama.cpp's format, in float32."""
    import gguf
    import transformers

    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

    spelt = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    spelt |= {one["id"]: one["content"] for one in tokenizer["added_tokens"]}
    kinds = dict.fromkeys(spelt, gguf.TokenType.NORMAL)
    for one in tokenizer["added_tokens"]:
        kinds[one["id"]] = gguf.TokenType.CONTROL if one["special"] else gguf.TokenType.USER_DEFINED
    tokens = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spelt.get(token, f"[unused {token}]") for token in tokens])
    writer.add_token_types([kinds.get(token, gguf.TokenType.UNUSED) for token in tokens])
    writer.add_token_merges(
        [one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_add_bos_token(True)
    writer.add_chat_template(transformers.AutoTokenizer.from_pretrained(folder).chat_template)

    size = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(folder / "model.safetensors").items():
        parts = name.split(".")
        # llama.cpp rotates neighbours, and transformers a head's two halves.
        if parts[-2] in ("q_proj", "k_proj"):
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        block = f"blk.{parts[2]}." if parts[1] == "layers" else ""
        writer.add_tensor(f"{block}{_NAMES[parts[-2]]}.weight", weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def serving(command, model):
    """Start a server as a worker would, with its telemetry off, and give its URL once it is ready."""
    process = ServerProcess(RemoteOptions(command=command), str(model))

    def is_ready():
        assert not (cause := process.why_ended()), cause
        with suppress(OSError), urlopen(f"{process.url.removesuffix('/v1')}/health", timeout=5):
            return True

    try:
        until(is_ready, 600, "the server starting")
        yield process.url
    finally:
        process.stop()
