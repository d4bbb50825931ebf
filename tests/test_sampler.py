import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from service.engine import sampler
from service.engine.sampler import Sampling, _lowest_kept, choose
from tests.parts import GPU, request, triton_kernels


def draws(logits, count, **options):
    settings = Sampling(request(**{"temperature": 1, "seed": 0} | options), len(logits))
    return choose(logits.expand(count, -1), [(settings, at) for at in range(count)])[:, 0].long()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setattr(sampler, "for_device", lambda name, _: triton_kernels(name))
    return GPU


def test_both_kernels_draw_from_the_distribution_and_score_any_token(device):
    logits = torch.full((5000,), -torch.inf, device=device)
    logits[[7, 4500, 4999]] = torch.tensor([0.2, 0.5, 0.3], device=device).log() + 30
    tokens = draws(logits, 300, top_k=2).tolist()
    assert set(tokens) == {4500, 4999}
    assert tokens.count(4500) / 300 == pytest.approx(5 / 8, abs=0.09)
    greedy = Sampling(request(), 5000), 0
    rows = torch.stack(
        [logits, logits, logits.index_fill(0, logits.new_tensor([9]).long(), torch.nan)]
    )
    chosen = choose(rows, [7, greedy, greedy]).cpu()
    assert chosen[:2, 0].tolist() == [7, 4500]
    assert chosen[:2, 1].exp().tolist() == pytest.approx([0.2, 0.5], abs=1e-4)
    assert chosen[2, 1].isnan()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 1000}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 0.0001}, [0, 1, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_filtered_distribution(options, expected):
    counts = draws(torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), 4000, **options).bincount(minlength=4)
    assert (counts / 4000).tolist() == pytest.approx(expected, abs=0.025)
    assert (counts > 0).tolist() == [share > 0 for share in expected]


def test_a_mixed_batch_keeps_the_tokens_that_transformers_keeps():
    torch.manual_seed(0)
    cases = [(5, 1.0), (0, 0.3), (0, 0.97), (700, 0.8), (700, 1.0)]
    scores = torch.randn(len(cases), 6000)
    settings = [Sampling(request(top_k=k, top_p=p, temperature=1), 6000) for k, p in cases]
    for row, kept, (k, p) in zip(
        scores, scores >= _lowest_kept(scores, settings)[:, None], cases, strict=True
    ):
        expected = TopPLogitsWarper(p)(None, TopKLogitsWarper(k or 6000)(None, row[None]))
        assert torch.equal(kept, expected[0].isfinite())


def test_all_64_bits_of_a_seed_count():
    streams = [draws(torch.zeros(1000), 8, seed=s).tolist() for s in (5, 5, 5 + 2**32, -5, None)]
    assert streams[0] == streams[1]
    assert len(set(map(tuple, streams))) == 4
