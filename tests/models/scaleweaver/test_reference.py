import pytest
import torch

from ponderweaver.files.checkpoints import ModelFileError, read_checkpoint
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import Schedule
from ponderweaver.models.scaleweaver.adapter import load_adapter
from ponderweaver.models.scaleweaver.reference import Gates, Reference, ReferenceAttention
from ponderweaver.pipelines.guidance import guidance_branches
from ponderweaver.pipelines.sampling import ScalePredictor
from ponderweaver.training.scaleweaver.loss import teacher_forced_logits
from tiny import new_objective, saved_and_loaded, tiny_transformer

CPU = torch.device("cpu")
QUANTISER = Quantiser(Schedule.nearest(0.75, "0.02M"), 1)
SCALES = len(QUANTISER.schedule)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def given():
    """An image's latent, its condition's, a black one's, and a prompt."""
    return *torch.randn(3, 1, 32, *QUANTISER.grid()), torch.randn(6, 512)


def cached_logits(transformer, latent, branches, hooks=None):
    predictor = ScalePredictor(transformer, QUANTISER, branches, CPU, hooks)
    earlier = [None, *(scale.accumulated for scale in QUANTISER.quantise(latent))]
    return torch.cat([predictor.logits(scale, earlier[scale]) for scale in range(SCALES)], dim=1)


def whole(transformer):
    return transformer.span(QUANTISER.schedule, range(SCALES), CPU)


def hooks(adapter, transformer, latents, gates=None):
    stream, span = adapter.stream(transformer), whole(transformer)
    kv_caches = [
        (1, list(stream(transformer, QUANTISER.condition_tokens(x), span))) for x in latents
    ]
    return ReferenceAttention(transformer.attention, [Reference(adapter.zero, kv_caches, gates)])


def text_only(text):
    return guidance_branches(text, text, [1] * SCALES, [1] * SCALES)


@pytest.mark.parametrize(
    ("trained", "gate", "same"), [(False, 1, True), (True, 0, True), (True, 1, False)]
)
def test_a_new_adapter_or_strength_zero_changes_no_logit(trained, gate, same, given, tmp_path):
    latent, condition, _, text = given
    transformer = tiny_transformer()
    plain = cached_logits(transformer, latent, text_only(text))
    adapter = saved_and_loaded(new_objective(transformer, trained), tmp_path)
    gates = Gates([torch.full((n, 1), gate) for n in QUANTISER.schedule.sizes], CPU, torch.float32)
    reference = hooks(adapter, transformer, [condition], gates)
    assert (
        torch.equal(cached_logits(transformer, latent, text_only(text), reference), plain) == same
    )


def test_cached_guided_logits_equal_equation_3_over_training_passes(given, tmp_path):
    latent, condition, black, text = given
    transformer, negative = tiny_transformer(), torch.randn(4, 512)
    objective = new_objective(transformer)
    (inputs, _), span = QUANTISER.teacher_forcing(latent), whole(transformer)
    both, image, base = (
        teacher_forced_logits(
            transformer, inputs, [prompt], span, objective.hooks(hint, QUANTISER, span)
        )
        for prompt, hint in ((text, condition), (negative, condition), (negative, black))
    )
    # The image-only branch stops after scale 1, and the base branch after scale 3.
    text_guidance, image_guidance = [4.0, 3.0, 2.0, 1.5, 1.0], [1.5, 1.0, 2.0, 1.5, 1.0]
    branches = guidance_branches(text, negative, text_guidance, image_guidance)
    assert [branch.scales for branch in branches] == [5, 4, 2]
    sizes = torch.tensor(QUANTISER.schedule.sizes)
    gamma, gamma_img = (
        torch.tensor(x).repeat_interleave(sizes)[:, None] for x in (text_guidance, image_guidance)
    )
    hints = [condition if branch.conditioned else black for branch in branches]
    reference = hooks(saved_and_loaded(objective, tmp_path), transformer, hints)
    torch.testing.assert_close(
        cached_logits(transformer, latent, branches, reference),
        base + gamma_img * (image - base) + gamma * (both - image),
        atol=2e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("gamma", "gamma_img", "count"), [(1, 1, 1), (3, 1, 2), (2, 2, 2), (3, 1.5, 3)]
)
def test_a_branch_without_weight_is_not_run(gamma, gamma_img, count):
    text = torch.zeros(1, 1)
    assert len(guidance_branches(text, text, [gamma] * 3, [gamma_img] * 3)) == count


def test_a_scale_reads_the_conditions_own_scale_and_no_later_one(given, tmp_path):
    latent, condition, _, text = given
    transformer = tiny_transformer()
    adapter = saved_and_loaded(new_objective(transformer), tmp_path)
    reference = hooks(adapter, transformer, [condition])
    before = cached_logits(transformer, latent, text_only(text), reference)
    start, end = QUANTISER.schedule.starts[3:5]
    for memory in reference.references[0].kv_caches[0][1]:
        memory[1, :, :, start:end] += 1
    changed = (cached_logits(transformer, latent, text_only(text), reference) != before).any(-1)[0]
    assert not changed[:start].any() and changed[start:end].all()


def test_the_backbone_keeps_its_own_layers(tmp_path):
    transformer = tiny_transformer()
    layers = dict(transformer.named_modules())
    saved_and_loaded(new_objective(transformer), tmp_path).stream(transformer)
    assert dict(transformer.named_modules()) == layers


def test_a_loaded_adapter_does_not_hold_its_file(tmp_path):
    transformer = tiny_transformer()
    new_objective(transformer).save(tmp_path / "mine.safetensors", torch.float32)
    checkpoint = read_checkpoint(tmp_path / "mine.safetensors")
    mapped = {tensor.data_ptr() for tensor in checkpoint.tensors.values()}
    assert not mapped & {x.data_ptr() for x in load_adapter(checkpoint, transformer).parameters()}


def test_a_file_for_another_backbone_or_release_is_refused(tmp_path):
    new_objective(tiny_transformer()).save(tmp_path / "mine.safetensors")
    checkpoint = read_checkpoint(tmp_path / "mine.safetensors")
    with pytest.raises(ModelFileError, match="mine.safetensors was trained for another backbone"):
        load_adapter(checkpoint, tiny_transformer("tiny_8b"))
    checkpoint.settings["version"] += 1
    with pytest.raises(ModelFileError, match="Update PonderWeaver"):
        load_adapter(checkpoint, tiny_transformer())
