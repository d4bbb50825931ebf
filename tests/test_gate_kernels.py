"""The gate's fused kernels, against its torch modules."""

import pytest
import torch

from service.model.kernels import block_cpu
from service.model.placement import Placement
from service.model.ragged import Ragged
from service.store.gates import load_gate
from tests.parts import GPU, RECORD, triton_kernels

LENGTHS = [2, 1, 3]


def prepared(folders, models, placement, stacked):
    """A placed gate, and the memory of three contexts, one of them past a kernel's span."""
    torch.manual_seed(0)
    gate, device = load_gate(folders / "deep").gate, placement.device
    gate.place(placement)
    each = []
    for length, content in ((5, "a"), (300, RECORD * 6), (40, RECORD)):
        states = torch.randn(length, 96).to(device, placement.dtype)
        words = models.content.speller("Return the job.", content)
        embed = models.content.decoder.embedding.to(device, placement.dtype).__getitem__
        each.append(gate.add_words(gate.encode([states]), [words], embed))
    if not stacked:
        return gate, each[0], Ragged(LENGTHS[:1], device)
    memory = each[0].blank(3, 320, 256)
    for index, one in enumerate(each):
        memory.write(index, one)
    return gate, memory, Ragged(LENGTHS, device)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_fused_block_equals_torch(backend, stacked, folders, models):
    device, formats = ("cpu", "int8") if backend == "cpu" else (GPU, "none")
    placement = Placement(torch.device(device), torch.float32, formats)
    gate, memory, ragged = prepared(folders, models, placement, stacked)
    x = 3 * torch.randn(len(ragged.owners), 64, device=device)
    for index in (0, -1):
        block, inputs = gate.blocks[index], (x, memory.kv[:, :, index], memory.bias)
        block.kernel = None
        expected = block(*inputs, ragged)
        block.kernel = (block_cpu if backend == "cpu" else triton_kernels("block")).Block(block)
        assert (expected[0] - x).abs().mean() > 0.01
        torch.testing.assert_close(block(*inputs, ragged), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("stacked", [False, True])
def test_the_cuda_pointer_equals_torch(stacked, folders, models):
    placement = Placement(torch.device(GPU), torch.float32, "none")
    gate, memory, ragged = prepared(folders, models, placement, stacked)
    rows = len(ragged.owners)
    x, logits = torch.randn(rows, 64, device=GPU), torch.randn(rows, 500, device=GPU)
    tokens = memory.spellings[ragged.owners, 0, 0, torch.arange(rows) % 2].long()
    candidates, _, boost = gate.pointer(x, tokens, logits, memory, ragged)
    expected = logits.scatter_add(1, candidates, boost)
    assert (expected - logits).abs().max() > 0.01
    triton_kernels("pointer").Pointer(gate.pointer)(x, tokens, logits, memory, ragged.owners)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
