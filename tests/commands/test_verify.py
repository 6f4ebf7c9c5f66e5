import sys
from itertools import product

import pytest
import torch

from ponder_cases import PonderCase
from ponderweaver import demo
from ponderweaver.__main__ import main
from ponderweaver.commands import speed_report
from ponderweaver.files.checkpoints import read_checkpoint, write_checkpoint
from ponderweaver.models import int8
from ponderweaver.pipelines.speed import SPEEDS
from weights import CASES, synthetic_checkpoint


def test_the_demo_models_pass(tmp_path, capsys):
    net, out = demo.FOLDER / demo.CONTROL_NET, tmp_path / "report.png"
    main(["verify", "--model", "demo", "--control-net", str(net), "--out", str(out)])
    report = capsys.readouterr().out
    assert report.count("\nok  ") == 7 and "FAIL" not in report and out.is_file()


def test_a_vae_of_the_right_shapes_but_wrong_weights_fails(tmp_path, capsys):
    right = read_checkpoint(demo.FOLDER / demo.VAE)
    wrong = synthetic_checkpoint({key: x.shape for key, x in right.tensors.items()})
    write_checkpoint(tmp_path / "vae.safetensors", wrong.tensors, right.settings)
    with pytest.raises(SystemExit, match="1"):
        main(["verify", "--model", "demo", "--vae", str(tmp_path / "vae.safetensors")])
    assert "FAIL VAE round trip" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("value", "verdict"), [(1.0, "was never trained: 0 of its 20"), (1.01, "was trained: 20")]
)
def test_it_tells_whether_a_released_selector_was_trained(value, verdict, tmp_path, capsys):
    tensors = PonderCase(CASES / "pixelponder", "stream_block").checkpoint("control").tensors
    for key in tensors:
        if key.startswith("select_net") and key.endswith(".scale"):
            tensors[key].fill_(value)
    torch.save(tensors, tmp_path / "pixelponder-fp32.bin")
    main(["verify", "--control-net", str(tmp_path / "pixelponder-fp32.bin")])
    assert verdict in capsys.readouterr().out


def test_the_speed_report_has_each_preset_and_precision(capsys, monkeypatch):
    monkeypatch.setattr(speed_report, "SEEDS", [0])
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    int8.kitchen.cache_clear()
    main(["verify", "--model", "demo", "--speed"])
    lines = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    rows = {(x[0], x[1]): x[2:] for x in lines if len(x) == 5 and x[1] in SPEEDS}
    assert set(rows) == set(product(["auto", "fp8", "int8"], SPEEDS))
    assert float(rows["auto", "exact"][0]) > 0 and rows["auto", "exact"][2] == "-"
    psnr = [float(rows["auto", x][2]) for x in ("skip fine guidance", "skip fine detail")]
    assert psnr[0] > psnr[1] > 10
    assert "needs comfy-kitchen" in rows["int8", "exact"][0]
