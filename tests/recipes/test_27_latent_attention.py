"""Recipe 27 and kc.latent_attention. Most cases have the same few sizes, so that they share compiled kernels."""

import math
from dataclasses import replace
from functools import partial

import kernel_cookbook as kc
from kernel_cookbook import book
from kernel_cookbook.bench import compare
from kernel_cookbook.bench.verify import run_guarded
from kernel_cookbook.kernel import is_hopper, planning
from kernel_cookbook.system.cards import SIMULATED_CARDS, simulating

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from support import VIEWS, as_view, captured, require_gpu_memory

pytestmark = pytest.mark.recipe("27")
recipe = book.load("27")
CPU = torch.device("cpu")
RUNGS = {
    "planned": recipe.plain,
    "mma": recipe.shared_tile,
    "staggered": partial(recipe.specialised, staggered=True),
}


@pytest.fixture(params=RUNGS)
def rung(request, device):
    if request.param == "staggered" and not is_hopper(device):
        pytest.skip("needs an H100")
    return partial(run_guarded, RUNGS[request.param])


def problem(device, lengths, Hq=3, Nq=1, dtype=torch.float16, page_size=16, **sizes):
    """With NaN in every row that no sequence holds, and -1 in the unused entries of the table."""
    sizes = {"d": 40, "dv": 24} | sizes
    (a,) = recipe.inputs(
        dtype, device, len(lengths), Hq, max(*lengths, 2 * page_size), Nq, page_size=page_size, **sizes
    )
    a.pages.normal_()
    for b, length in enumerate(lengths):
        unused = torch.arange(length, a.capacity, device=device)
        a.pages[a.block_table[b, unused // page_size], unused % page_size] = math.nan
        a.block_table[b, -(-length // page_size) :] = -1
    return a._replace(lengths=torch.tensor(lengths, dtype=torch.int32, device=device))


def packed(a, offsets, tokens):
    q = torch.randn(tokens, a.q.shape[1], a.q.shape[3], dtype=a.q.dtype, device=a.q.device)
    offsets = torch.tensor(offsets, dtype=torch.int32, device=q.device)
    return recipe.arrange(q, *a[1:4], offsets, value_size=a.dv, scale=a.scale)


def public(a):
    return kc.latent_attention(*a[:4], value_size=a.dv, scale=a.scale)


@pytest.mark.parametrize(
    ("lengths", "Hq", "Nq"),
    [
        ([0, 3, 17], 3, 1),
        ([330], 3, 2),  # one job, in several pieces
        ([1500], 3, 1),  # and in so many that the merge divides them between lanes
        (
            [1, 66, 64],
            35,
            2,
        ),  # a team of several blocks; a query that sees no key; a tile that one token cannot see
        ([7], 2, 9),
    ],
)
def test_lengths_heads_and_queries(rung, device, lengths, Hq, Nq):
    a = problem(device, lengths, Hq, Nq)
    compare(rung(a), recipe.reference(a))


def test_the_queries_are_the_last_tokens(rung, device):
    a = problem(device, [5], Nq=2)
    a.q.zero_()
    a.pages[a.block_table[0, 0], :5] = torch.arange(5.0, device=device).half()[:, None]
    assert rung(a)[0, 0, :, 0].tolist() == [1.5, 2.0]


def test_a_mixed_step(rung, device):
    """With a prompt, a sequence that has no query, single tokens, and rows of q that belong to no sequence."""
    a = packed(problem(device, [30, 9, 150, 0]), [1, 24, 24, 25, 26], tokens=28)
    out = rung(a)
    compare(out, recipe.reference(a))
    assert not out[0, :, [0, 25, 26, 27]].any()


@pytest.mark.parametrize("page", [-1, 2**31 - 1])
def test_a_page_outside_the_pool_spoils_only_its_sequence(rung, device, page):
    a = problem(device, [20, 145, 33], Nq=2)
    expected = recipe.reference(a)
    a.block_table[1, 9] = page  # of the last key, which the first query does not even see
    out = rung(a)
    assert out[1].isnan().all()
    compare(out[::2], expected[::2])


def test_large_scores_that_keep_rising(rung, device):
    a = problem(device, [200])
    a.q.fill_(100)
    rows = (torch.arange(208, device=device) // 2).half()[:, None].expand(-1, 40)
    a.pages[a.block_table[0]] = rows.view(13, 16, 40)
    assert (rung(a) == 99).all()
    a.q.fill_(-100)
    a.pages.add_(500)  # and scores far below any finite stand-in for minus infinity
    assert (rung(a) == 500).all()


LIST_PIECES = kc.Kernel(
    r"""
extern "C" __global__ void list_pieces(int* pieces, const Page* table, const Length* lengths,
                                       const Offset* q_offsets, int* cut_jobs, T* out, float* partial, Plan plan,
                                       Problem p) {
    __shared__ Planning planning;
    Share share = {p, plan, table, lengths, q_offsets, planning};
    share.find(cut_jobs);
    share.for_each([&](const Piece& piece) {
        if (threadIdx.x == 0) {
            reinterpret_cast<int2*>(pieces)[piece.team * p.B + piece.job.b] = {piece.begin, piece.end};
        }
    });
}
""",
    uses=[recipe.SHARE],
)


def plan_of(a):
    """For each team, its steps of each sequence, and the job that it tells the merge about."""
    found = []

    def launch(teams, rest, **defines):
        pieces = torch.zeros(teams, len(a.lengths), 2, dtype=torch.int32)
        LIST_PIECES(teams, 128, (pieces, *rest), Br=64, **defines)
        found.append([[range(*ends) for ends in team] for team in (-(-pieces // 64)).tolist()])
        found.append(rest[3].tolist())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "MERGE", lambda *_, **__: None)
        recipe.attend(a, launch, Br=64, Bc=64, blocks_per_sm=1)
    return found


@hypothesis.given(
    st.lists(st.sampled_from([0, 1, 64, 700, 30000]), min_size=1, max_size=8), st.sampled_from([1, 40])
)
@hypothesis.settings(max_examples=6)
def test_the_plan_covers_every_step_once_in_equal_shares(lengths, repeats):
    lengths = torch.tensor(lengths * repeats, dtype=torch.int32)
    q, pages = torch.zeros(len(lengths), 1, 1, 8).half(), torch.zeros(1, 30000, 8).half()
    a = recipe.arrange(q, pages, torch.zeros(len(lengths), 1).int(), lengths, value_size=2, scale=1.0)
    shares, cut_jobs = plan_of(a)
    steps = [max(-(-length // 64), 1) for length in lengths.tolist()]
    expected = {}
    for b, count in enumerate(steps):
        assert [step for share in shares for step in share[b]] == list(range(count))
        owners = [team for team, share in enumerate(shares) if share[b]]
        expected |= dict.fromkeys(owners[:-1], (b, owners[0], owners[-1]))
    assert {team: (job[0], *job[6:]) for team, job in enumerate(cut_jobs) if job[2]} == expected
    costs = [sum(len(piece) + recipe.GAP_STEPS for piece in share if piece) for share in shares]
    assert max(costs) <= (sum(steps) + recipe.GAP_STEPS * len(steps)) / len(shares) + 3 * recipe.GAP_STEPS + 1


def test_blocks_that_take_many_jobs(rung, device, monkeypatch):
    """As on a small card: each team has a piece, whole jobs, and another piece."""
    small = replace(recipe.card_of(device), sm_count=2)
    monkeypatch.setattr(recipe, "card_of", lambda _: small)
    a = problem(device, [70, 0, 5, 130, 260, 1, 65, 9])
    compare(rung(a), recipe.reference(a))


def test_views_of_every_argument(device):
    a = problem(device, [9, 20], Nq=2)
    expected = recipe.reference(a)
    for kind in VIEWS[1:]:
        compare(public(recipe.Latents(*(as_view(x, kind) for x in a[:4]), a.dv, a.scale)), expected)


def test_any_sizes_with_int64_indices_and_a_negative_scale(device):
    a = problem(device, [11, 4], Hq=2, dtype=torch.bfloat16, page_size=1, d=1031, dv=515)
    a = a._replace(block_table=a.block_table.long(), lengths=a.lengths.long(), scale=-0.05)
    out = kc.latent_attention(a.q[:, :, 0], *a[1:4], value_size=a.dv, scale=a.scale)
    compare(out, recipe.reference(a)[:, :, 0])
    a.block_table[0, 0] += 2**32
    assert public(a)[0].isnan().all()


def test_lengths_are_clamped(device):
    a = problem(device, [32, 0])
    assert torch.equal(public(a._replace(lengths=a.lengths.new_tensor([2**31 - 1, -5]))), public(a))


@pytest.mark.parametrize(
    ("B", "Hq", "Nq", "pages", "width"), [(0, 3, 1, 2, 2), (2, 0, 1, 2, 2), (2, 3, 0, 2, 2), (2, 3, 1, 0, 0)]
)
def test_nothing_to_do(device, B, Hq, Nq, pages, width):
    q, pool = (torch.ones(shape, device=device).half() for shape in ((B, Hq, Nq, 40), (pages, 16, 40)))
    table, lengths = (torch.ones(shape, dtype=torch.int32, device=device) for shape in ((B, width), (B,)))
    out = kc.latent_attention(q, pool, table, lengths, value_size=24, scale=1.0)
    assert out.shape == (B, Hq, Nq, 24) and not out.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value_size": 41}, ValueError, "value_size is 41.* a row has 40"),
        ({"value_size": 0}, ValueError, "value_size must be at least 1"),
        ({"value_size": 8.0}, TypeError, "value_size must be an int"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        (
            {"pages": torch.zeros(2, 16, 1, 40).half()},
            ValueError,
            r"pages must have shape \[pages, page_size, d\]",
        ),
        ({"pages": torch.zeros(2, 16, 48).half()}, ValueError, "d = 48, but q has d = 40"),
        ({"pages": torch.zeros(2, 16, 40)}, TypeError, "pages is torch.float32 and q torch.float16"),
        ({"lengths": torch.zeros(2).int()}, ValueError, "lengths .* B = 2"),
        ({"block_table": torch.zeros(1, 2)}, TypeError, "block_table is torch.float32"),
        ({"block_table": torch.zeros(1).int().expand(1, 2**27)}, ValueError, "block_table spans more than"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    a = problem(CPU, [5])
    arguments = dict(zip(("q", "pages", "block_table", "lengths", "value_size", "scale"), a))
    with pytest.raises(error, match=message):
        kc.latent_attention(**arguments | changes)


@pytest.mark.parametrize(
    ("arch", "d", "page_size", "is_wgmma"),
    [("sm_90", 576, 64, True), ("sm_90", 576, 5, False), ("sm_75", 768, 64, False)],
)
def test_the_function_uses_tensor_cores_within_the_shared_memory(arch, d, page_size, is_wgmma):
    with simulating(arch), planning() as launches:
        public(problem(CPU, [9], page_size=page_size, d=d, dv=512))
    assert 0 < launches[0].shared <= SIMULATED_CARDS[arch].shared_limit
    assert ("wgmma_wait" in launches[0].variant.source) == is_wgmma


@pytest.mark.parametrize("Nq", [1, 2])
def test_the_peers_compute_the_same(Nq):
    a = problem(CPU, [9, 20], Nq=Nq, dtype=torch.float32)
    for call in (recipe.LADDER.peers[0].prepare(a), recipe.sdpa_peer(recipe.SDPBackend.MATH, a)):
        compare(call(), recipe.reference(a))


# ---- A model's layer


def projections(kind, H, d_h, d_v, d_c, dtype, device):
    """With the weights that they stand for, in float64."""
    W = torch.randn(H * (d_h + d_v), d_c, device=device).to(dtype) / 8
    w = recipe.Projections(W, d_h, 1 + torch.rand(d_c, device=device), 0.1)
    if kind == "floats":
        return w, W.double()
    packed = kc.quantize_weight(W.float().repeat(1, 2), bits=4, group_size=32)
    exact = book.quantized_weights.reference_weight(packed).unflatten(1, (2, d_c)).sum(1)
    order = torch.randperm(d_c, device=device)
    return w._replace(W=packed, order=order.int()), exact


@pytest.mark.parametrize(
    ("kind", "dtype", "n", "d_h", "d_v", "d_c"),
    [
        ("floats", torch.bfloat16, 67, 136, 72, 136),
        ("two INT4 terms, reordered", torch.bfloat16, 3, 16, 8, 40),
        ("two INT4 terms, reordered", torch.float32, 3, 5, 7, 11),
    ],
)
def test_a_layer_stores_its_rows_and_multiplies_by_head(device, kind, dtype, n, d_h, d_v, d_c):
    H, d_R = 2, 8
    w, W = projections(kind, H, d_h, d_v, d_c, dtype, device)
    W_UK, W_UV = W.view(H, -1, d_c).split([d_h, d_v], 1)
    q, kv = (
        torch.randn(n, H * (d_h + d_R) + d_c + d_R, device=device).to(dtype).split([H * (d_h + d_R), d_c + d_R], 1)
    )
    q, turns = q.unflatten(1, (H, -1)), torch.randn(n, d_R // 2, dtype=torch.complex64, device=device)
    positions, slots = torch.randperm(n, device=device), torch.arange(n, device=device) - 1
    rows = torch.zeros(n + 1, d_c + d_R, dtype=dtype, device=device)
    tokens = recipe.Tokens(q, kv, positions, torch.view_as_real(turns), interleaved=False)
    absorbed = run_guarded(recipe.absorb, tokens, w, slots, rows[1:])

    def rotated(x):
        return torch.view_as_real(torch.complex(*x.double().chunk(2, -1)) * turns[positions, None]).flatten(2)

    q_C = torch.einsum("nhi,hic->nhc", q[..., :d_h].double(), W_UK)
    compare(absorbed, torch.cat([q_C, rotated(q[..., d_h:])], 2))
    c = torch.nn.functional.rms_norm(kv[:, :d_c].double(), (d_c,), w.gamma.double(), w.eps)
    c = c if w.order is None else c[:, w.order]
    compare(rows[1:n], torch.cat([c, rotated(kv[:, None, d_c:])[:, 0]], 1)[1:])
    assert not rows[[0, n]].any()  # the first token has no slot

    sums = absorbed[..., :d_c].contiguous()
    expected = torch.einsum("nhc,hoc->nho", sums.double(), W_UV).flatten(1)
    out = run_guarded(recipe.expand_values, sums, w)
    compare(out, expected)
    if dtype == torch.bfloat16:  # weights that were rounded to 16 bits would change about half of the results
        assert (out != expected.to(dtype)).float().mean() < 0.05


# ---- On a GPU only


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("Hq", "Nq", "page_size"), [(16, 1, 64), (128, 2, 64), (128, 1, 16), (20, 3, 8), (128, 3, 256), (16, 300, 40)]
)
def test_deepseeks_shapes(dtype, Hq, Nq, page_size):
    lengths = [5000, 0, 1, 777, 64, 12345, *range(300, 1300, 37)]
    a = problem(torch.device("cuda"), lengths, Hq, Nq, dtype, page_size, d=576, dv=512)
    expected = recipe.reference(a)
    for call in (public, recipe.shared_tile) if dtype == torch.float16 else (public,):
        out = run_guarded(call, a)
        compare(out, expected)
        assert all(torch.equal(call(a), out) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize("Hq", [16, 128])
def test_a_mixed_step_of_deepseeks_shape(Hq):
    a = problem(torch.device("cuda"), [900, 4000, 17, 300, 2500], Hq, d=576, dv=512)
    a = packed(a, [0, 300, 301, 302, 302, 306], tokens=320)
    compare(run_guarded(recipe.best_rung, a), recipe.reference(a))


@pytest.mark.gpu
def test_a_graph_follows_its_inputs_while_another_stream_runs():
    a, other = (problem(torch.device("cuda"), [3000, 900, 70], 128, d=576, dv=512) for _ in range(2))
    replay, side = captured(lambda: public(a)), torch.cuda.Stream()
    a.lengths.copy_(torch.tensor([5, 900, 0]))
    a.q.normal_()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        beside = [public(other) for _ in range(10)]
    out = [replay().clone() for _ in range(10)]
    torch.cuda.synchronize()
    compare(out[-1], recipe.reference(a))
    compare(beside[-1], recipe.reference(other))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNGS)
def test_a_pool_past_2_to_the_31_and_a_batch_of_65536(name):
    if name == "staggered" and not is_hopper(torch.device("cuda")):
        pytest.skip("needs an H100")
    require_gpu_memory(9)
    a = problem(torch.device("cuda"), [100], Hq=1, page_size=64, d=576, dv=512)
    pool = torch.empty(2**31 // (64 * 576) + 9, 64, 576, dtype=torch.float16, device="cuda")
    pool[-2:] = a.pages
    q, table, lengths = (x.expand(65536, *x.shape[1:]) for x in (a.q, a.block_table + len(pool) - 2, a.lengths))
    out = RUNGS[name](recipe.Latents(q, pool, table, lengths, a.dv, a.scale))
    compare(out, recipe.reference(a).expand(65536, -1, -1, -1))
