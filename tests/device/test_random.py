import pytest
import torch

from tests.support.helpers import DEVICE, FLOATS, stat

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
        ("log_normal_", (1, 0.5), torch.distributions.LogNormal(1, 0.5)),
        ("cauchy_", (1, 2), torch.distributions.Cauchy(1, 2)),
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


def test_draws_with_a_parameter_for_each_element():
    parameters = torch.tensor([0.0, 0.3, 1.0]).expand(COUNT, 3)
    there = parameters.to(DEVICE)
    torch.testing.assert_close(torch.bernoulli(there).mean(0).cpu(), parameters[0], atol=0.02, rtol=0)
    deviations, means = torch.std_mean(torch.normal(1 - there, there).cpu(), 0)
    torch.testing.assert_close((1 - means, deviations), (parameters[0], parameters[0]), atol=0.03, rtol=0)
    with pytest.raises(RuntimeError, match="probabilit"):
        torch.bernoulli(there + 1).cpu()


def test_geometric_counts_trials():
    counts = torch.empty(COUNT, dtype=torch.int64, device=DEVICE).geometric_(0.25).cpu().bincount() / COUNT
    torch.testing.assert_close(counts[:4], torch.tensor([0, 0.25, 0.1875, 0.1406]), atol=0.015, rtol=0)


def test_a_permutation_has_every_number_once_in_no_order():
    order = torch.randperm(COUNT, device=DEVICE).cpu()
    assert order.sort().values.equal(torch.arange(COUNT))
    assert torch.corrcoef(torch.stack([order, torch.arange(COUNT)]).float())[0, 1].abs() < 0.03
