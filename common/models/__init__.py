"""Everything around a model but its kernels.

Running a model
  files, settings, checkpoint   a folder or the hub; config.json; the tensors
  families, gpt2, llama         which architecture a checkpoint has; its weights, and the forward pass in torch
  tokenizer, chat               text to ids and back; a conversation to a prompt
  loading, progress             precision, device and memory; what the simulator is doing
  sequence, graphs              an engine's ids, position and seed; records and replays its work
  generation, requests          the loop that drives an engine; what a server of many prompts is asked
  model                         what kc.from_pretrained returns
  ranks                         the processes of recipe 19

Running a model's recipe
  demo, writing                 its flags; what --prompt does
  subject, *_peers              the model under study, real or random; the decoders that ours is timed against
  trials, accuracy              verifies and times one engine; KL and perplexity on a fixed text
  studies, accuracy_study       its tables
  rungs                         --rung, --emit-cuda and a rung's row, for all the studies
  llama_studies, breakdown      recipe 14 on the shapes of larger models; where recipe 08's step spends its time
  serving_*, parallel_*         the runs of recipes 15 and 19
"""

from .generation import Engine, Sampling
from .loading import PRECISIONS
from .model import Model

__all__ = ["PRECISIONS", "Engine", "Model", "Sampling"]
