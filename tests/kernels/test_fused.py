import pytest
import torch

from ponderweaver.kernels import fused


def double(x, out):
    out.copy_(x + 1)
    return 2 * x


def wrong_result(x, out):
    return double(x, out) + 1


def wrong_write(x, out):
    return 2 * x


def clobbering(x, out):
    return double(x, out) + x.zero_()


def not_a_number(x, out):
    return double(x, out) * torch.nan


def broken(x, out):
    raise RuntimeError("no compiler")


def counted(kernel, monkeypatch, second=None):
    monkeypatch.setattr(fused, "can_fuse", lambda _: True)
    monkeypatch.setattr(fused.Fused, "failed", set())
    monkeypatch.setattr(fused, "BACKENDS", dict.fromkeys(["first", "second"], lambda _: True))
    function, calls = fused.Fused(double), []
    function.kernel = {"first": lambda *x: calls.append(1) or kernel(*x), "second": second}.get
    return function, calls


def test_a_right_kernel_is_checked_once_and_then_used(monkeypatch):
    function, calls = counted(double, monkeypatch)
    for _ in range(3):
        function(torch.randn(2, 3, 4), torch.zeros(2, 3, 4))
    assert len(calls) == 1 + 3


@pytest.mark.parametrize("kernel", [wrong_result, wrong_write, clobbering, not_a_number, broken])
def test_a_faulty_kernel_never_touches_the_result(kernel, monkeypatch, caplog):
    function, calls = counted(kernel, monkeypatch)
    for _ in range(2):
        x, out = torch.randn(2, 3, 4), torch.zeros(2, 3, 4)
        assert torch.equal(function(x, out), 2 * x)
        assert torch.equal(out, x + 1)
    assert len(calls) == 1
    assert "double kernel failed" in caplog.text


@pytest.mark.parametrize("kernel", [wrong_result, broken])
def test_a_broken_back_end_warns_once_and_is_not_tried_again(kernel, monkeypatch, caplog):
    functions, calls = zip(*(counted(kernel, monkeypatch) for _ in range(3)), strict=True)
    for function in functions:
        for width in (4, 8):
            x = torch.randn(2, 3, width)
            assert torch.equal(function(x, torch.zeros_like(x)), 2 * x)
    assert calls == ([1], [], []) and len(caplog.records) == 1


@pytest.mark.parametrize(("first", "second_calls"), [(double, 0), (broken, 2)])
def test_the_second_back_end_runs_only_if_the_first_fails(first, second_calls, monkeypatch):
    seen = []
    function, _ = counted(first, monkeypatch, lambda *x: seen.append(1) or double(*x))
    function(torch.randn(2, 3, 4), torch.zeros(2, 3, 4))
    assert len(seen) == second_calls
