"""Everything around a model but its kernels.

Running a model                                       Measuring one
checkpoint   files, from a folder or the hub          accuracy        KL and perplexity on a fixed text
families     which architecture a checkpoint has      trials          verifies and times one engine
gpt2, llama  weights, and the forward pass in torch   subject         the model under study, real or random
tokenizer    text to ids and back                     *_peers         the decoders that ours is timed against
chat         a conversation to a prompt               studies         the tables of a model recipe
loading      precision, device and memory             llama_studies   those on the shapes of larger models
generation   the loop that drives an engine           serving_*       those of recipe 15
graphs       records and replays an engine's work     demo            a model recipe's flags, and --prompt
sequence     an engine's ids, position and seed
requests     what a server of many prompts is asked   breakdown       where a step of recipe 08 spends its time
progress     what the simulator is doing
ranks        the processes of recipe 19               parallel_*      its checks and counts
model        what kc.from_pretrained returns
"""

from .generation import Engine, Sampling
from .loading import PRECISIONS
from .model import Model

__all__ = ["PRECISIONS", "Engine", "Model", "Sampling"]
