"""FunHash, forward and backward, beside the same layer in plain torch and an EmbeddingBag."""

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.timing import OURS, SpeedTable, measure

BATCH, BAG, OUTPUTS, VOCABULARY = 4096, 20, 64, 1_000_000
GOLDEN, FIRST, SECOND = (
    x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def shifted(x: Tensor, bits: int) -> Tensor:
    """torch has no unsigned shift."""
    return (x >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def mix(x: Tensor) -> Tensor:
    x = shifted(x, 30).bitwise_xor_(x).mul_(FIRST)
    x = shifted(x, 27).bitwise_xor_(x).mul_(SECOND)
    return shifted(x, 31).bitwise_xor_(x)


def plain_torch(
    values: Tensor, keys: Tensor, segments: Tensor, weight: Tensor, block: int
) -> Tensor:
    """The very same hash, taken once per block, for a power of two of weights."""
    state = torch.tensor(0)
    for value in (0, 0, keys[:, None]):
        state = mix((state + GOLDEN) ^ value)
    slots = mix(state + torch.arange(1, OUTPUTS // block + 1) * GOLDEN)
    slots = shifted(slots, 65 - len(weight).bit_length())
    if block > 1:
        slots = (slots[..., None] + torch.arange(block)).bitwise_and_(len(weight) - 1)
    negated = (mix(state - GOLDEN) >> torch.arange(OUTPUTS)).bitwise_and_(1)
    factors = negated.float().mul_(-2).add_(1).mul_(values[:, None])
    terms = weight.index_select(0, slots.flatten()).view(-1, OUTPUTS) * factors
    return weight.new_zeros(BATCH, OUTPUTS).index_add_(0, segments, terms)


def seconds_of(num_weights: int, block: int) -> dict[str, float]:
    keys, values = torch.randint(VOCABULARY, (BATCH * BAG,)), torch.rand(BATCH * BAG)
    segments, grad = torch.arange(BATCH * BAG) // BAG, torch.randn(BATCH, OUTPUTS)
    weight = torch.randn(num_weights, requires_grad=True)
    entries = values, keys, segments, weight

    def step(out: Tensor, parameter: Tensor = weight) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, parameter, grad)

    contenders = {
        OURS: lambda: step(mh.fun_hash(*entries, num_outputs=OUTPUTS, block=block)),
        "plain torch": lambda: step(plain_torch(*entries, block)),
    }
    torch.testing.assert_close(*(f() for f in contenders.values()), atol=1e-4, rtol=1e-4)
    if block > 1:
        bag = torch.nn.EmbeddingBag(VOCABULARY, OUTPUTS, mode="sum", sparse=True)
        starts = torch.arange(BATCH) * BAG
        contenders["nn.EmbeddingBag, sparse"] = lambda: step(bag(keys, starts, values), bag.weight)
    return measure(contenders)


def main() -> None:
    torch.manual_seed(0)
    table = SpeedTable("Weights, block")
    for block in (1, 32):
        for bits in (16, 20, 23):
            table.add(f"2^{bits}, {block}", seconds_of(2**bits, block))


if __name__ == "__main__":
    main()
