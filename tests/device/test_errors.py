import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, assert_same, sample, stat


def ones(*shape, **options):
    return torch.ones(shape, device=DEVICE, **options)


def ids(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: ones(2, 3) + ones(4), RuntimeError, "size of tensor a .3. must match"),
        (lambda: ones(2, 3) @ ones(4, 5), RuntimeError, "2x3 and 4x5"),
        (lambda: ones(2, 3) @ ones(3, 2, dtype=torch.half), RuntimeError, "same dtype"),
        (lambda: ones(3) + torch.ones(3), RuntimeError, "same device"),
        (lambda: F.linear(torch.ones(2, 3), ones(3, 3)), RuntimeError, "same device"),
        (lambda: torch.cat([ones(3), torch.ones(3)]), RuntimeError, "same device"),
        (lambda: F.embedding(ids(1, 10), ones(10, 4)).cpu(), IndexError, "index 10 is out of range .* size 10"),
        (lambda: F.embedding(ids(-1), ones(10, 4)).cpu(), IndexError, "index -1 is out of range"),
        (lambda: F.embedding(ids(2**32 + 1), ones(10, 4)).cpu(), IndexError, "index 4294967297"),
        (lambda: (ids(4) // ids(0)).cpu(), RuntimeError, "division by zero"),
        (lambda: torch.multinomial(-ones(4), 1).cpu(), RuntimeError, "probability tensor"),
        (lambda: torch.empty(2**44, device=DEVICE), torch.OutOfMemoryError, "out of memory"),
        (lambda: torch.ones(1, device="webgpu:15"), RuntimeError, "no device webgpu:15"),
    ],
)
def test_a_mistake_is_named_and_the_device_still_works(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
    assert (ones(5) * 2).sum().item() == 10


def test_a_bad_index_writes_nothing():
    target = ones(4).index_copy_(0, ids(7), ones(1) * 9)
    with pytest.raises(IndexError):
        torch.webgpu.synchronize()
    assert target.tolist() == [1, 1, 1, 1]


def test_a_missing_op_warns_once_by_name_and_runs_on_the_cpu(allow_fallback, recwarn):
    x = sample(9).abs()
    for _ in range(2):
        assert_same(torch.special.i1(x.to(DEVICE)), torch.special.i1(x))
    assert ["aten::special_i1" in str(warning.message) for warning in recwarn] == [True]
    assert stat("cpu_fallbacks") == 2


def test_strict_mode_refuses_a_missing_op():
    with pytest.raises(NotImplementedError, match=r"aten::i0.*TORCHWICK_STRICT"):
        torch.i0(ones(3))


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_fallback_sees_the_strides_that_its_backward_pass_does(allow_fallback):
    def gradient(x):
        return torch.autograd.grad(torch.linalg.det(x.requires_grad_()[:, ::2]), x)

    x = sample(4, 8)
    assert_same(gradient(x.to(DEVICE)), gradient(x))


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_fallback_fills_a_strided_output(allow_fallback):
    x, output = sample(4, 5), torch.empty(2, 4, device=DEVICE).T
    assert torch.narrow_copy(x.to(DEVICE), 1, 1, 2, out=output) is output
    assert_same(output, x[:, 1:3])


def test_lazy_conjugates_and_negations_can_be_copied():
    x = torch.randn(5, dtype=torch.complex64)
    there = x.to(DEVICE).conj()
    assert_same([there, there.clone(), there.imag], [x.conj(), x.conj(), -x.imag])
