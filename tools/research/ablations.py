"""The papers' ablations: on the demo models, and ScaleWeaver's on any Infinity."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ponderweaver import InfinityPipeline, demo
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.conditions.sets import ConditionSet
from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.kernels.bits import bit_probability
from ponderweaver.models.infinity.loading import load_transformer
from ponderweaver.models.pixelponder.loading import load_control_net
from ponderweaver.models.precision import Precision
from ponderweaver.models.scaleweaver.adapter import AdapterConfig
from ponderweaver.pipelines.backbone import Backbone
from ponderweaver.pipelines.request import Request
from ponderweaver.training.data.dataset import Dataset
from ponderweaver.training.job import Task
from ponderweaver.training.progress import ProgressBars
from ponderweaver.training.report import print_table
from ponderweaver.training.scaleweaver.job import AdapterJob, coarse_scales
from ponderweaver.training.scaleweaver.loss import teacher_forced_logits
from ponderweaver.training.scaleweaver.objective import AdapterObjective
from ponderweaver.training.similarity import ssim

from . import pixelponder, tokeniser
from . import scaleweaver_variants as variants
from .adapter_study import AdapterStudy
from .flux import FluxFactory
from .infinity import fit_adapter
from .measure_flux import FluxStudy
from .measure_var import VARStudy
from .stage import OPS, PRECISION, Workspace

ADAPTER_STEPS, CONTROL_NET_STEPS = 500, 700


class Variant(NamedTuple):
    """`depth` is the share of the blocks that the condition stream runs through."""

    objective: type[AdapterObjective] = AdapterObjective
    rank: int = 16
    depth: float = 0.5
    low_memory: bool = False


ADAPTER_VARIANTS = {
    "Reference Attention": Variant(),
    "spatial addition": Variant(variants.SpatialAddition),
    "MM-Attention": Variant(variants.MultiModalAttention),
    "no zero projection": Variant(variants.WithoutZeroProjection),
    "rank 4": Variant(rank=4),
    "rank 8": Variant(rank=8),
    "last half of the blocks": Variant(variants.LastBlocks, depth=1),
    "all blocks": Variant(depth=1),
    "low-memory recipe": Variant(low_memory=True),
}
# The patch size, and whether the outputs start at zero.
CONTROL_NET_VARIANTS = {
    "patch size 2": (2, True),
    "patch size 4": (4, True),
    "patch size 8": (8, True),
    "no zero initialisation": (2, False),
}


@torch.no_grad()
def _generate(
    objective: AdapterObjective, pipeline: InfinityPipeline, captions: list[str], hints: Tensor
) -> Tensor:
    """Sample with no guidance and no cache: each scale runs the training pass up to itself."""
    backbone, runtime, transformer = pipeline.backbone, pipeline.runtime, objective.backbone
    quantiser, device = backbone.quantiser((1, 1)), next(objective.parameters()).device
    conditions = torch.cat([backbone.encode(x, runtime) for x in hints.split(1)]).to(device)
    texts = [backbone.encode_prompt(caption, runtime) for caption in captions]
    latent, inputs = torch.zeros_like(conditions), quantiser.pack(conditions)[:, :0]
    for scale, size in enumerate(quantiser.schedule.sizes):
        inputs = torch.cat([inputs, quantiser.tokens(latent, scale)], 1) if scale else inputs
        span = transformer.span(quantiser.schedule, range(scale + 1), device)
        with torch.autocast(device.type, torch.bfloat16, transformer.dtype == torch.bfloat16):
            hooks = objective.hooks(conditions, quantiser, span)
            logits = teacher_forced_logits(transformer, inputs, texts, span, hooks)[:, -size:]
        odds = bit_probability(logits.float() / torch.tensor(Request.temperature), Request.top_p)
        latent = latent + quantiser.residual(quantiser.unpack(torch.rand_like(odds) < odds, scale))
    return torch.cat([backbone.decode(part, runtime) for part in latent.split(1)])


class VariantJob(AdapterJob):
    """A run of any variant. Only Reference Attention can be sampled from a file."""

    def _task(self, backbone: Backbone, data: Dataset) -> Task:
        task = super()._task(backbone, data)
        self.objective: Any = task.objective
        return task._replace(sample=lambda: torch.zeros(1, 3, 8, 8))


def own_model_ablations(study: AdapterStudy, steps: int) -> None:
    """Train each variant of the canny adapter by the paper's recipe, on any model and images."""
    rows, depth = [], study.pipeline.backbone.transformer.config.depth
    for name, variant in ADAPTER_VARIANTS.items():
        sizes = {"rank": variant.rank, "blocks": round(variant.depth * depth), "micro_batch": 1}
        job = study.job(f"ablation {name}", "canny", "paper", steps, **sizes).job
        run = VariantJob(study.files, ["canny"], job, "paper", variant.low_memory)
        run.objective_class = variant.objective
        run.train(ProgressBars())
        torch.manual_seed(0)
        pairs = zip(study.captions, study.maps("canny").split(1), strict=True)
        images = torch.cat([_generate(run.objective, study.pipeline, [x], y) for x, y in pairs])
        rows.append([name, study.score("canny", images), ssim(images, study.truth)])
    print_table(["Variant", "Edge F1", "SSIM"], rows)


def adapter_ablations(space: Workspace, study: VARStudy) -> None:
    """Train and measure each variant of the canny adapter."""
    rows, hints, pool = [], study.maps("canny"), space.pool(3000)
    for name, variant in ADAPTER_VARIANTS.items():
        torch.manual_seed(0)
        precision = Precision.named("fp8", PRECISION.compute) if variant.low_memory else PRECISION
        transformer = load_transformer(
            read_checkpoint(space.models / demo.TRANSFORMER), precision, OPS
        )
        blocks = round(variant.depth * transformer.config.depth)
        config = AdapterConfig(
            {"canny": {}}, transformer.config, blocks, variant.rank, variant.rank
        )
        scales = coarse_scales(tokeniser.BUDGET) if variant.low_memory else 0
        objective = variant.objective(transformer, config, scales)
        fit_adapter(space, f"ablation {name}", objective, pool, ADAPTER_STEPS)
        torch.manual_seed(0)
        captions = [scene.caption for scene in study.scenes]
        generated = _generate(objective, study.model, captions, hints)
        rows.append(
            [
                name,
                fidelity("canny", generated, hints).scores.mean().item(),
                ssim(generated, study.truth),
            ]
        )
    print_table(["Variant", "Edge F1", "SSIM"], rows)


def control_net_ablations(space: Workspace, new_flux: FluxFactory, study: FluxStudy) -> None:
    """Train and measure each variant of the control net, on conditions that each show a third."""
    rows, given = [], study.conditions(parted=True)
    for name, (patch_size, zero_output) in CONTROL_NET_VARIANTS.items():
        file, config = (
            space.states / f"ablation {name}.safetensors",
            replace(pixelponder.CONFIG, zero_output=zero_output),
        )
        pixelponder.fit_control_net(
            space, new_flux, config, CONTROL_NET_STEPS, file, {patch_size: 1}
        )
        generated, _ = study.generate(
            load_control_net(read_checkpoint(file)), ConditionSet(given, patch_size)
        )
        rows.append([name, ssim(generated, study.truth)])
    print_table(["Variant", "SSIM"], rows)
