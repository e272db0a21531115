"""Everything around a model but its kernels.

checkpoint   files, from a folder or the hub      gpt2         GPT-2's weights, and its forward pass in torch
tokenizer    text to ids and back                 gpt2_peers   the decoders that ours is timed against
loading      precision, device and memory         accuracy     KL and perplexity on a fixed text
generation   the loop that drives an engine       trials       verifies and times one engine
model        what kc.from_pretrained returns      studies      the tables of a model recipe
progress     what the simulator is doing          demo         its flags, and --prompt
                                                  subject      the model it studies, real or random
"""

from .generation import Engine, Sampling
from .loading import PRECISIONS
from .model import Model

__all__ = ["PRECISIONS", "Engine", "Model", "Sampling"]
