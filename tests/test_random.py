import pytest
import torch
from helpers import DEVICE, FLOATS, stat

COUNT = 20000


def largest_gap(samples, cdf):
    """The Kolmogorov-Smirnov statistic."""
    return (cdf(samples.cpu().double().sort().values) - torch.linspace(0, 1, len(samples))).abs().max()


@pytest.mark.parametrize(
    ("method", "arguments", "distribution"),
    [
        ("uniform_", (-2, 3), torch.distributions.Uniform(-2, 3)),
        ("normal_", (1, 2), torch.distributions.Normal(1, 2)),
        ("exponential_", (3,), torch.distributions.Exponential(3)),
    ],
)
def test_distributions(method, arguments, distribution):
    samples = getattr(torch.empty(COUNT, device=DEVICE), method)(*arguments)
    assert stat("dispatches") == 1
    assert largest_gap(samples, distribution.cdf) < 2 / COUNT**0.5


@pytest.mark.parametrize("dtype", FLOATS)
def test_rand_stays_below_one(dtype):
    assert torch.rand(COUNT, dtype=dtype, device=DEVICE).max() < 1


def test_integers_cover_their_range():
    assert torch.randint(-3, 4, (500,), device=DEVICE).cpu().unique().tolist() == list(range(-3, 4))


def test_multinomial_follows_the_weights():
    weights = torch.tensor([1.0, 0, 5, 2])
    draws = torch.multinomial(weights.to(DEVICE).expand(COUNT, 4), 1).cpu()
    torch.testing.assert_close(draws.flatten().bincount() / COUNT, weights / 8, atol=0.015, rtol=0)
    assert sorted(torch.multinomial(weights.to(DEVICE), 3).tolist()) == [0, 2, 3]


def test_seeds_and_states_repeat_a_sequence():
    torch.manual_seed(7)
    first, state, second = torch.randn(9, device=DEVICE), torch.webgpu.get_rng_state(), torch.randn(9, device=DEVICE)
    assert not first.equal(second)
    torch.webgpu.set_rng_state(state)
    assert torch.randn(9, device=DEVICE).equal(second)
    assert torch.randn(9, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(7)).equal(first)
    assert torch.webgpu.initial_seed() == 7


def test_a_compiled_graph_draws_anew_on_each_call():
    noise = torch.compile(lambda x: x + torch.rand_like(x), backend="webgpu", fullgraph=True)
    zeros = torch.zeros(9, device=DEVICE)
    assert not noise(zeros).equal(noise(zeros))
