"""Holds a real model, in each precision, to another library's fp32 on the same checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from ..bench import Finding, Mismatch
from . import accuracy, gpt2_peers, trials
from .loading import PRECISIONS
from .model import Model
from .subject import NEW_TOKENS, PROMPT, Subject, library_logits


def accuracy_study(
    subject: Subject,
    build: Callable[[str], trials.Inspectable],
    precisions: Sequence[str],
    most_kl: Mapping[str, float],
    device: torch.device,
) -> Iterator[Finding]:
    """build(precision) gives an engine. In 16 bits, its KL may be at most the library's own in that type."""
    ids, installed = subject.ids, gpt2_peers.has_transformers()
    expected = library_logits(subject, device, torch.float32)(ids)
    results, faults = {}, []
    for precision in precisions:
        engine = build(precision)
        tokens = Model(engine).generate_ids(ids[:PROMPT], max_tokens=NEW_TOKENS, temperature=0)
        prefill = accuracy.mean_kl(expected, engine.logits(ids))
        logits = trials.decode_logits(engine, ids)
        results[precision] = prefill, accuracy.mean_kl(expected, logits), accuracy.perplexity(logits, ids), tokens
        del engine, logits

    rows: list[list[str | float]] = []
    in_fp32 = library_logits(subject, device, torch.float32)
    for precision, (prefill, decode, perplexity, tokens) in results.items():
        best = in_fp32(ids[:PROMPT] + tokens[:-1])[PROMPT - 1 :].argmax(1).tolist()
        same = next((i for i in range(NEW_TOKENS) if tokens[i] != best[i]), NEW_TOKENS)
        theirs = None
        if precision in ("fp16", "bf16"):
            theirs = accuracy.mean_kl(expected, library_logits(subject, device, PRECISIONS[precision])(ids))
        limit = most_kl.get(precision, theirs)
        if limit is not None and not (prefill <= limit and decode <= limit):
            faults.append(f"in {precision}, KL is {prefill:.1e} and {decode:.1e}, above {limit:.1e}")
        if precision == "fp32" and same < NEW_TOKENS:
            faults.append(f"in fp32, greedy token {same} differs")
        rows.append([precision, prefill, decode, theirs or "", f"{perplexity:.2f}", f"{same} of {NEW_TOKENS}"])
    library = "transformers" if installed else "plain torch"
    columns = ["precision", "KL, prefill", "KL, decode", f"KL of {library}", "perplexity", "same greedy tokens"]
    note = (
        f"The reference's perplexity is {accuracy.perplexity(expected, ids):.2f}."
        " Greedy tokens count up to the first that differs."
    )
    yield Finding(f"Against {library} in fp32, over {len(ids)} tokens of prose", columns, rows, note)
    if faults:
        raise Mismatch("; ".join(faults))
