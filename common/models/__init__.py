"""Everything around a model but its kernels.

From files to weights
  files, checkpoint        a folder or the hub; its config and tensors
  families                 the table: one row for each architecture
  config, rope             a model's sizes and structure; the tables of its positions
  settings, loader         the settings and the tensors of a row, read strictly
  formats                  tensors that are already quantised
  placement                precision, device and memory
  weights, packing         the layout that the kernels read, and the way into it
  cache_scales             what fits keys and values into an FP8 cache

Running them
  decoder, cache           the one forward pass; the kinds of KV cache
  recurrent                the states that layers of linear attention keep instead
  sequence                 the engine of one sequence, which recipes 08, 14 and 16 give a faster step
  generation               how tokens are drawn; what recipe 15's engine needs from one sequence
  tokenizer, chat          text to ids and back; a conversation to a prompt, in which control_tokens stay text
  options, answer          settings and their defaults; a request, its stop strings and its events
  preparer                 from a prompt and its settings to a request
  model, pretrained        what kc.from_pretrained returns, and that function
  progress                 what the loader or the simulator is doing
"""

from .cache import PAGE_SIZE, Cache, FlatCache, PagedCache, Pages
from .checkpoint import Checkpoint
from .config import Config
from .decoder import Decoder
from .generation import Engine, Sampling
from .loader import Key, Tensors, read_tensors
from .model import Model
from .packing import pack
from .placement import PRECISIONS, Precision, free_bytes
from .recurrent import States
from .sequence import SequenceEngine
from .weights import Block, CacheScales, Linear, Matrix, Norm, Pieces, Weights

__all__ = [
    "PAGE_SIZE",
    "PRECISIONS",
    "Block",
    "Cache",
    "CacheScales",
    "Checkpoint",
    "Config",
    "Decoder",
    "Engine",
    "FlatCache",
    "Key",
    "Linear",
    "Matrix",
    "Model",
    "Norm",
    "PagedCache",
    "Pages",
    "Pieces",
    "Precision",
    "Sampling",
    "SequenceEngine",
    "States",
    "Tensors",
    "Weights",
    "free_bytes",
    "pack",
    "read_tensors",
]
