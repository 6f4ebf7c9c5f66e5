import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from ponderweaver.models import demo
from ponderweaver.models.checkpoints import ModelFileError
from ponderweaver.models.infinity.releases import TEXT_ENCODER
from ponderweaver.models.infinity.text import TextEncoder


@pytest.fixture(scope="module")
def flan():
    folder = snapshot_download("google/flan-t5-small", allow_patterns=list(TEXT_ENCODER.patterns))
    return TextEncoder.load(Path(folder), torch.float32)


@pytest.mark.parametrize("prompt", ["A red (fox:1.2) in snow.", "", "雪の中の狐", "word " * 900])
def test_features_equal_the_authors_padded_encoding(flan, prompt):
    tokens = flan.tokenizer(
        [prompt], max_length=512, padding="max_length", truncation=True, return_tensors="pt"
    )
    count = tokens.attention_mask.sum()
    assert tokens.input_ids[0, count - 1] == flan.tokenizer.eos_token_id
    padded = flan.encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
    torch.testing.assert_close(flan([prompt], 512)[0], padded[0, :count], atol=1e-5, rtol=0)


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
def test_an_incomplete_folder_is_refused(lost, tmp_path):
    folder = shutil.copytree(demo.FOLDER / demo.TEXT_ENCODER, tmp_path / "my-t5")
    (folder / lost).unlink()
    with pytest.raises(ModelFileError, match="my-t5.*Download"):
        TextEncoder.load(folder, torch.float32)
