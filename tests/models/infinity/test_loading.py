import json
import re

import pytest
import torch
from safetensors.torch import save_file

from instruments import mapped_files
from ponderweaver.files import checkpoints
from ponderweaver.files.checkpoints import Checkpoint, ModelFileError, read_checkpoint
from ponderweaver.models.infinity.loading import load_transformer, load_vae
from ponderweaver.models.precision import Precision
from weights import key_list, meta_checkpoint, model_keys, synthetic_checkpoint

CONSTANTS = ("zero_k_bias", "lfq.mask")


@pytest.fixture(scope="module")
def tensors():
    return synthetic_checkpoint(model_keys("tiny_head96")).tensors


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("infinity_2b", 2_204_564_032),
        ("infinity_8b", 8_375_791_824),
        ("infinity_layer12", 125_185_696),
        ("vae_d32", 110_118_051),
        ("vae_d14_patchify", 81_624_209),
    ],
)
def test_released_key_lists_load_whole(name, parameters):
    load = load_vae if name.startswith("vae") else load_transformer
    model = load(meta_checkpoint(key_list(f"keys_{name}")))
    # Loading turns the VAE's upsampling convolutions from 3x3 into 4x4.
    sizes = (x[..., :3, :3] if x.shape[2:] == (4, 4) else x for x in model.parameters())
    assert sum(x.numel() for x in sizes) == parameters


@pytest.mark.parametrize(
    ("name", "load"), [("tiny_head96", load_transformer), ("tiny_vae_d14", load_vae)]
)
def test_every_missing_tensor_is_named(name, load):
    keys = {key: shape for key, shape in model_keys(name).items() if not key.endswith(CONSTANTS)}
    for missing in list(keys)[::3]:
        with pytest.raises(ModelFileError, match=re.escape(missing)):
            load(meta_checkpoint({key: shape for key, shape in keys.items() if key != missing}))


def test_a_misshapen_tensor_is_named():
    key = "block_chunks.1.module.0.ffn.fc2.weight"
    with pytest.raises(ModelFileError, match=re.escape(f"{key} has shape (3, 4)")):
        load_transformer(meta_checkpoint(model_keys("tiny_head96") | {key: [3, 4]}))


def sharded(folder, tensors, index, suffix, save):
    shard_of = {key: f"part-{i % 2}{suffix}" for i, key in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({key: x for key, x in tensors.items() if shard_of[key] == shard}, folder / shard)
    (folder / index).write_text(json.dumps({"weight_map": shard_of}))
    return folder


def saved(path, state, save=torch.save):
    save(state, path)
    return path


FORMS = {
    "slim": lambda at, x: saved(at / "m.pth", x | {"lvl_1L": torch.zeros(3)}),
    "training": lambda at, x: saved(at / "m.pth", {"trainer": {"gpt_fsdp": x}, "args": {"a": 1}}),
    "unsharded training": lambda at, x: saved(at / "m.pth", {"trainer": {"gpt_wo_ddp": x}}),
    "safetensors": lambda at, x: saved(at / "m.SAFETENSORS", x, save_file),
    "one chunk": lambda at, x: saved(
        at / "m.pth",
        {re.sub(r"block_chunks.(\d).module.0", r"blocks.\1", k): v for k, v in x.items()},
    ),
    "safetensors shards": lambda at, x: sharded(
        at, x, "model.safetensors.index.json", ".safetensors", save_file
    ),
    "pickle shards": lambda at, x: sharded(
        at, x, "pytorch_model.bin.index.json", ".bin", torch.save
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_published_forms_load_alike_and_without_a_copy(form, tensors, tmp_path):
    loaded = load_transformer(read_checkpoint(FORMS[form](tmp_path, tensors))).state_dict()
    torch.testing.assert_close(loaded, load_transformer(Checkpoint("", tensors)).state_dict())
    assert all(mapped_files(tmp_path, tensor.data_ptr()) for tensor in loaded.values())


@pytest.mark.parametrize("form", FORMS)
def test_a_converting_load_maps_one_file_at_a_time_and_keeps_none(
    form, tensors, tmp_path, monkeypatch
):
    def read(path):
        assert not mapped_files(tmp_path)
        checkpoint = read_checkpoint(path)
        assert mapped_files(tmp_path) == {path.name}
        return checkpoint

    monkeypatch.setattr(checkpoints, "read_checkpoint", read)
    precision = Precision.named("bf16", torch.bfloat16)
    loaded = load_transformer(read_checkpoint(FORMS[form](tmp_path, tensors)), precision)
    assert not mapped_files(tmp_path)
    wanted = load_transformer(Checkpoint("", tensors), precision)
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "with_unused", [lambda x, unused: x | unused, lambda x, unused: {"trainer": x, "adam": unused}]
)
def test_a_file_that_is_half_unused_does_not_stay_mapped(with_unused, tensors, tmp_path):
    unused = {f"unused.{key}": x.clone() for key, x in tensors.items()}
    path = saved(tmp_path / "m.pth", with_unused(tensors, unused))
    loaded = load_transformer(read_checkpoint(path))
    assert not mapped_files(tmp_path)
    assert torch.equal(loaded.head.weight, tensors["head.weight"])


def test_a_vae_loads_without_its_inner_wrappers(tmp_path):
    checkpoint = synthetic_checkpoint(model_keys("tiny_vae_d14"))
    bare = {re.sub(r"\.(conv|norm)\.(\w+)$", r".\2", k): x for k, x in checkpoint.tensors.items()}
    loaded = load_vae(read_checkpoint(saved(tmp_path / "vae.pth", {"vae": bare, "ema": None})))
    torch.testing.assert_close(loaded.state_dict(), load_vae(checkpoint).state_dict())
    assert not mapped_files(tmp_path)


def test_fp8_nearly_halves_the_2b():
    def size(name):
        precision = Precision.named(name, torch.bfloat16)
        model = load_transformer(meta_checkpoint(key_list("keys_infinity_2b")), precision)
        return sum(parameter.nbytes for parameter in model.parameters())

    assert size("fp8") < 0.53 * size("bf16") < 2.4e9
