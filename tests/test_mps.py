"""What MPS refuses is never asked of it. The meta device and the CPU stand in for it."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from instruments import on_meta
from ponderweaver import demo
from ponderweaver.__main__ import main
from ponderweaver.models import precision
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import Schedule
from ponderweaver.models.precision import Precision
from ponderweaver.training.data.demo_scenes import write_scenes

FP8 = torch.float8_e4m3fn


class LikeMPS(TorchDispatchMode):
    """Refuses some types on a device, and pooling to an uneven size on any device but the CPU."""

    def __init__(self, device, types=(FP8, torch.float64)):
        super().__init__()
        self.device, self.types = device, types

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            assert x.device.type != self.device or x.dtype not in self.types, function
        if "adaptive" in function.__name__ and not arguments[0].is_cpu:
            sides = zip(arguments[0].shape[-2:], arguments[1], strict=True)
            assert all(before % after == 0 for before, after in sides), function
        return result


@pytest.fixture
def no_fp8(monkeypatch):
    monkeypatch.setattr(precision, "DEVICES_WITHOUT_8_BITS", ("cpu",))
    return LikeMPS("cpu", [FP8])


@pytest.mark.parametrize(
    ("best", "device", "storage"),
    [
        (torch.bfloat16, "mps", torch.bfloat16),
        (torch.float32, "mps", torch.float16),
        (torch.bfloat16, "cuda", FP8),
    ],
)
def test_fp8_means_16_bits_on_mps_alone(best, device, storage):
    assert Precision.named("fp8", best).on(torch.device(device)) == Precision(best, storage)
    assert Precision.named("auto", best).on(torch.device(device)) == Precision(best, best)


def test_the_quantiser_runs_on_the_device():
    quantiser = Quantiser(Schedule.nearest(1, "1M"), 1)
    with on_meta(), LikeMPS("meta"):
        results = quantiser.teacher_forcing(torch.empty(1, 32, 64, 64, device="meta"))
    assert all(x.is_meta for x in results)


def test_verify_passes_in_fp8(no_fp8, capsys):
    net = str(demo.FOLDER / demo.CONTROL_NET)
    with no_fp8:
        main(["verify", "--model", "demo", "--control-net", net, "--precision", "fp8"])
    assert capsys.readouterr().out.count("\nok  ") == 7


def test_low_memory_training_evaluation_and_generation_run(no_fp8, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenes").mkdir()
    write_scenes(tmp_path / "scenes", range(2))
    data = "--model demo --kinds canny --low-memory --data scenes"
    with no_fp8:
        main(f"train {data} --steps 1 --batch-size 1 --out mine.safetensors".split())
        main(f"evaluate {data} --limit 1 --adapter mine.safetensors --out scores".split())
        main(["generate", "--model=demo", "--precision=fp8", "--out=a.png", "--prompt=a ball"])
    assert (tmp_path / "a.png").is_file() and any((tmp_path / "scores").iterdir())


@pytest.mark.usefixtures("comfyui")
def test_the_loader_nodes_keep_no_fp8(no_fp8):
    from ponderweaver.nodes.host.runtime import precision_named

    assert precision_named("fp8") == Precision(torch.float32, torch.float16)


@pytest.mark.usefixtures("comfyui")
@pytest.mark.parametrize(("on_mac", "wanted"), [(True, torch.float16), (False, FP8)])
def test_a_low_memory_flux_is_fp8_except_on_a_mac(on_mac, wanted, monkeypatch):
    from ponderweaver.nodes.host.flux_parts import flux_parts

    flux = flux_parts(demo.FOLDER / demo.FLUX, None, None).denoiser.flux
    load = mock.Mock(return_value=mock.Mock(model=mock.Mock(diffusion_model=flux)))
    monkeypatch.setattr("comfy.sd.load_diffusion_model_state_dict", load)
    monkeypatch.setattr("comfy.utils.load_torch_file", lambda *_, **__: {})
    monkeypatch.setattr(torch.mps, "is_available", lambda: on_mac)
    flux_parts(Path("flux.sft"), None, None, fp8=True)
    load.assert_called_once_with({}, {"dtype": wanted})
    assert flux.single_blocks[0].linear1.weight.dtype == wanted
