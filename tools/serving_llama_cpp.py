"""llama.cpp as a contender of tools/serving.py, through its own benchmark programs, in F16 and Q4_0.

They feed random tokens and draw none, and give all the prompts of a batch one length. They have no arrivals.
"""

import importlib
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import serving_workloads as workloads
from serving_workloads import Figure, Shape


def write_model(shape: Shape, file: Path) -> None:
    writer = importlib.import_module("gguf").GGUFWriter(file, shape.model_type)
    width, hidden, d, vocabulary = shape.hidden_size, shape.intermediate_size, shape.head_dim, shape.vocab_size
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(d)
    writer.add_value_length(d)
    writer.add_rope_dimension_count(d)
    writer.add_layer_norm_rms_eps(1e-5)

    q, kv = d * shape.num_attention_heads, d * shape.num_key_value_heads
    layer = {"attn_q": [q, width], "attn_k": [kv, width], "attn_v": [kv, width], "attn_output": [width, q]}
    layer |= {"ffn_gate": [hidden, width], "ffn_up": [hidden, width], "ffn_down": [width, hidden]}
    layer |= {"attn_norm": [width], "ffn_norm": [width]}
    if shape.model_type == "qwen3":
        layer |= {"attn_q_norm": [d], "attn_k_norm": [d]}
    tensors = {f"blk.{i}.{name}": sizes for i in range(shape.num_hidden_layers) for name, sizes in layer.items()}
    tensors |= {"token_embd": [vocabulary, width], "output_norm": [width]}
    if not shape.tie_word_embeddings:
        tensors["output"] = [vocabulary, width]
    noise = np.random.default_rng(0).normal(0, 0.02, 2**23 + 1).astype(np.float16)
    for name, sizes in tensors.items():
        values = np.resize(noise, sizes) if len(sizes) == 2 else np.ones(sizes, np.float32)
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(program: str, *arguments: object) -> list[dict[str, Any]]:
    command = [f"llama-{program}", *map(str, arguments)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def figures_of(name: str, precision: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        write_model(workloads.SHAPES[name], model := Path(folder) / "f16.gguf")
        if precision == "int4":
            run("quantize", model, model := Path(folder) / "q4_0.gguf", "Q4_0")
        on_gpu = "-m", model, "-ngl", 999

        def seconds(batch: int, prompt: int, new: int, runs: int = workloads.RUNS) -> float:
            sizes = "-npp", prompt, "-ntg", new, "-npl", ",".join([str(batch)] * runs)
            room = "-c", batch * 256 * -(-(prompt + new) // 256), "-b", 2048, "-ub", 2048
            rows = run("batched-bench", *on_gpu, "-fa", "on", *sizes, *room, "--output-format", "jsonl")
            return min(row["t"] for row in rows)

        sizes = "-p", workloads.LONG_PROMPT, "-n", 0, "-b", 4096, "-ub", "1024,4096", "-r", workloads.RUNS
        prefills = run("bench", *on_gpu, "-fa", 1, *sizes, "-o", "jsonl")
        if not prefills[0]["gpu_info"]:
            raise RuntimeError("this build of llama.cpp finds no GPU")
        yield "version", f"build {prefills[0]['build_number']}"
        yield workloads.PREFILL, max(max(row["samples_ts"]) for row in prefills)
        for batch in workloads.BATCHES:
            new = workloads.SHORT_ANSWER
            yield workloads.batch_name(batch), batch * new / seconds(batch, workloads.SHORT_PROMPT, new)
        if workloads.SHAPES[name].model_type == "llama":
            mean = round(statistics.mean(map(len, workloads.mixed_lengths()[0])))
            requests, new = workloads.REQUESTS, workloads.ANSWER
            yield workloads.MANY, requests * new / seconds(requests, mean, new, runs=2)  # the first loads kernels


if __name__ == "__main__":
    workloads.report(figures_of)
