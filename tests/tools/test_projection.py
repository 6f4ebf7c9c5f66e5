"""The projection's counts and times, on work small enough to do by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from instruments import META, on_meta
from ponderweaver.kernels.linear import linear_gelu
from ponderweaver.kernels.norms import residual_norm
from ponderweaver.models.int8 import Int8Linear
from projection import GPU, RESERVED_BYTES, TRANSFER_RATE, Counts, ProjectedRuntime, project

SLOW = GPU(
    "slow", matmul=1e9, attention=1e8, bandwidth=1e9, memory=RESERVED_BYTES + 6_000_000, int8=4e9
)


def empty(*shape):
    return torch.empty(shape, device=META)


def test_products_attention_and_other_kernels_each_run_at_their_own_rate():
    x, heads = empty(1000, 1000), empty(1, 2, 100, 50)

    def work():
        (x @ x.T).view(-1).relu()
        F.scaled_dot_product_attention(heads, heads, heads)
        torch.ones(5) + 1

    run = project(work)
    assert run.counts == Counts(2e9 + 4e6, 8e6, launches=3, synchronisations=0, uploaded=0)
    assert run.seconds(SLOW) == pytest.approx(15e-6 + 2 + 0.008 + 0.04)
    assert run.peak_bytes == 8e6


def test_the_host_runs_ahead_of_the_gpu_until_it_reads_a_value():
    x, one = empty(1000, 1000), empty(1)

    def seconds(between):
        run = project(lambda: (x.relu(), between(), [one.relu() for _ in range(100)]))
        return run.counts.synchronisations, run.seconds(SLOW) - 0.008 - 15e-6

    assert seconds(one.relu) == (0, pytest.approx(101 * 2e-6))
    assert seconds(one.item) == (1, pytest.approx(100 * 15e-6 + 2 * 2e-6))


@torch.no_grad()
def test_a_fused_function_is_one_kernel_only_with_triton():
    x, vector = empty(1, 100, 64), empty(1, 1, 64)
    fused, plain = (
        project(lambda: residual_norm(x, None, None, vector, vector, torch.bfloat16), backends)
        for backends in (["kitchen", "triton"], ["kitchen"])
    )
    assert (fused.counts.launches, plain.counts.launches) == (1, 2)
    assert fused.counts.traffic == 6400 * (4 + 2) + 64 * 4
    assert fused.peak_bytes == 6400 * 2 < plain.peak_bytes
    assert (fused.launch_seconds, plain.launch_seconds) == (25e-6, 15e-6)


@torch.no_grad()
def test_an_epilogue_saves_a_launch_and_none_of_the_product():
    arguments = empty(1, 100, 64), empty(32, 64), empty(32)
    fused, plain = (
        project(lambda: linear_gelu(*arguments), backends).counts
        for backends in (["cublas"], ["triton"])
    )
    assert (fused.launches, plain.launches) == (1, 2)
    assert fused.flops == plain.flops == 2 * 100 * 64 * 32


@pytest.mark.parametrize(("memory", "uploads", "downloads"), [(SLOW.memory, 3, 2), (1e12, 2, 0)])
def test_models_that_do_not_fit_together_are_moved(memory, uploads, downloads):
    first, second = (nn.Linear(1000, 1000, bias=False, device=META) for _ in range(2))
    runtime = ProjectedRuntime(SLOW._replace(memory=memory))
    run = project(lambda: [runtime.load([x], 0) for x in (first, second, first)])
    assert run.counts.uploaded == uploads * 4e6
    assert run.seconds(SLOW) == pytest.approx((uploads + downloads) * (4e6 / TRANSFER_RATE + 15e-6))


def test_remembered_layouts_are_torchs_own():
    def layouts():
        x = empty(4, 6)
        results = [x * 2, x.T * 2, x.int() * 2, x.int() * 2.0, x.sum(0), x.sum(1), x.half()]
        return [(y.shape, y.stride(), y.dtype) for y in results]

    expected = layouts()
    with on_meta():
        assert layouts() == layouts() == expected


def test_an_8_bit_product_pays_for_quantising_its_input():
    layer, x = Int8Linear(empty(1024, 1024), None), empty(1000, 1024).bfloat16()
    layer.scale = empty(1024)
    run = project(lambda: layer(x))
    assert run.counts == Counts(2000 * 1024**2, 3000 * 1024, 2, 0, 0)
    assert run.seconds(SLOW) == pytest.approx(15e-6 + 3000 * 1024 / 1e9 + 2000 * 1024**2 / 4e9)
