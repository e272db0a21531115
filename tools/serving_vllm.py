"""vLLM as a contender of tools/serving.py: its default kernels and scheduler, dummy weights, and no tokenizer."""

import importlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import serving_workloads as workloads
from serving_workloads import Figure, Prompt

# A benchmark should send nothing out, and listen on no network. The last two would compile kernels with nvcc.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
vllm = importlib.import_module("vllm")


def meet_in_a_file(executor: object) -> tuple[str, int, int]:
    """In place of a TCP store, which listens on every address. vLLM's own process imports this script too."""
    return (Path(tempfile.mkdtemp()) / "store").as_uri(), 0, 0


importlib.import_module("vllm.v1.executor.uniproc_executor").UniProcExecutor._distributed_args = meet_in_a_file

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
MATRICES = [*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
# With dummy weights the matrices must be named, or vLLM finds none that is quantised, and runs bf16.
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
INT4["modules_in_block_to_quantize"] = MATRICES


class VLLM:
    def __init__(self, shape: workloads.Shape, precision: str, folder: str) -> None:
        config = shape._asdict() | {"architectures": [ARCHITECTURES[shape.model_type]], "eos_token_id": None}
        config |= {"dtype": "bfloat16"} | ({"quantization_config": INT4} if precision == "int4" else {})
        (Path(folder) / "config.json").write_text(json.dumps(config), "utf-8")
        token_bytes = 4 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim
        settings = {"load_format": "dummy", "skip_tokenizer_init": True}
        # With a cache of a given size, the share of memory only has to be free at the start.
        settings |= {"kv_cache_memory_bytes": 16 * workloads.cache_pages(shape) * token_bytes}
        settings |= {"gpu_memory_utilization": 0.1}
        self.llm = vllm.LLM(folder, **settings, enable_prefix_caching=False)  # no workload shares a prefix
        self.names = (f"stream {i}" for i in itertools.count())

    @staticmethod
    def settings(count: int, temperature: float = 0, **more: Any) -> Any:
        return vllm.SamplingParams(
            max_tokens=count, temperature=temperature, ignore_eos=True, detokenize=False, **more
        )

    def generate(self, prompts: Sequence[Prompt], counts: Sequence[int], temperature: float) -> list[list[int]]:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(inputs, [self.settings(n, temperature) for n in counts], use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    def add(self, prompt: Prompt, count: int) -> str:
        settings = self.settings(count, output_kind=vllm.sampling_params.RequestOutputKind.DELTA)
        self.llm.llm_engine.add_request(name := next(self.names), {"prompt_token_ids": prompt}, settings)
        return name

    def step(self) -> list[tuple[str, int]]:
        return [(news.request_id, len(news.outputs[0].token_ids)) for news in self.llm.llm_engine.step()]


def figures_of(shape: str, precision: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        contender = VLLM(workloads.SHAPES[shape], precision, folder)
        yield "version", vllm.__version__
        yield from workloads.measure(contender, shape, precision)


if __name__ == "__main__":
    workloads.report(figures_of)
