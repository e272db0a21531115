from kernel_cookbook.bench.peers import eager_and_compiled

import torch


def test_the_compiled_peer_starts_afresh_for_each_layout_and_only_then(monkeypatch):
    """Past eight layouts of one function, torch.compile stops compiling it."""
    events = []
    monkeypatch.setattr(torch.compiler, "reset", lambda: events.append("reset"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: events.append("compile") or function)
    eager, compiled = eager_and_compiled(lambda x: x.sum())
    assert (eager.compiled, compiled.compiled) == (False, True)
    for x in (torch.ones(2), 3 * torch.ones(2), torch.ones(5), torch.ones(5).half()):
        assert compiled.prepare(x)() == eager.prepare(x)() == x.sum()
    assert events == ["reset", "compile"] * 3
