import pytest
import torch

from tests.support.helpers import DEVICE, assert_same, check, sample, stat


def numbers(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def check_parts(function, *inputs, **options):
    """Compares real and imaginary parts, which have a tolerance."""

    def as_real(*arguments):
        results = function(*arguments)
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]

    return check(as_real, *inputs, **options)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_complex_rope(compiled):
    turns = torch.polar(torch.ones(7, 1, 8), sample(7, 1, 8))
    dispatches = check(rotated, sample(2, 7, 3, 16, dtype=torch.bfloat16), turns, compiled=compiled)
    assert dispatches == (1 if compiled else 3)


def test_complex_rope_has_gradients():
    def gradients(x, angles):
        inputs = x.requires_grad_(), angles.requires_grad_()
        return torch.autograd.grad(rotated(x, torch.polar(torch.ones_like(angles), angles)).sin().sum(), inputs)

    check(gradients, sample(5, 3, 8), sample(5, 1, 4))


def test_arithmetic():
    def results(z, w, x):
        functions = torch.exp, torch.log, torch.sqrt, torch.sgn, torch.abs, torch.angle, torch.reciprocal, torch.neg
        mixed = z + w, z - 2j, z * w.conj(), z / w, x / z, x * 1j, z**2, z**w, z == w, torch.complex(x, -x)
        return [*mixed, z.clone().mul_(w), *(function(z) for function in functions)]

    check_parts(results, numbers(4, 5).T, numbers(4), sample(5, 1), tolerance=1e-4)


def test_moving_and_adding_up():
    def results(z, rows):
        changed = z.clone()
        changed[rows[:2]] = 1 - 2j
        moved = torch.cat([z, z[:1]]), z[rows], z.flip(0), torch.where(z.real > 0, z, 3j), z.index_add(0, rows, z[:3])
        return [changed, *moved, z.sum(1), z.mean(), z.cumsum(0), z.mH @ z, z.norm(dim=0), z.new_full((2,), 1 + 1j)]

    check_parts(results, numbers(6, 4), torch.tensor([4, 1, 4]))


def test_random_numbers_have_the_variance_of_the_cpus():
    assert torch.randn(4000, dtype=torch.complex64, device=DEVICE).abs().square().mean().item() == pytest.approx(1, 0.1)


@pytest.mark.parametrize("length", [1, 2, 45, 127, 131, 400, 1024])
def test_fourier_transforms(length):
    """131 is a prime that takes the way through a convolution."""

    def results(x, z):
        fft = torch.fft
        return fft.rfft(x, norm="ortho"), fft.ifft(z, dim=0), fft.irfft(z, length, 0)

    check_parts(results, sample(3, length), numbers(length, 2))


def test_fourier_transforms_of_several_dimensions_and_their_gradient():
    def results(x):
        spectrum = torch.fft.rfft2(x.requires_grad_())
        back = torch.fft.irfft2(spectrum * spectrum.abs(), x.shape[-2:])
        return torch.fft.fftn(x, dim=(0, 2)), back, *torch.autograd.grad(back.sin().sum(), x)

    check_parts(results, sample(2, 6, 5), tolerance=2e-4)


def test_a_spectrogram_and_its_inverse():
    def results(sound, window):
        spectrum = torch.stft(sound, 400, 160, window=window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum, 400, 160, window=window)

    check(results, sample(2, 1600), torch.hann_window(400), tolerance=1e-4)


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_converted_to_the_bit(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(every.to(DEVICE).float(), every.float(), 0)
    # Every tie between two neighbours is a bf16.
    values = torch.cat([torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float(), sample(1000) * 30])
    assert_same(values.to(DEVICE).to(dtype).view(torch.uint8), values.to(dtype).view(torch.uint8))
    assert stat("readbacks") == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.uint16])
def test_any_other_cast_is_a_fallback(dtype, monkeypatch):
    x = torch.arange(5.0, device=DEVICE)
    with pytest.raises(NotImplementedError, match=r"copy_ has no kernel on webgpu from Float to .*STRICT"):
        x.to(dtype)
    monkeypatch.delenv("TORCHWICK_STRICT")
    assert torch.equal(x.to(dtype).cpu(), x.cpu().to(dtype))
    assert stat("cpu_fallbacks") == 1
