"""From a user's pictures to a PixelPonder control net."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
from accelerate import PartialState
from torch import Tensor

from ..kernels.pictures import Size, clean_picture
from ..models.conditions import Condition, ConditionSet
from ..models.infinity.schedule import Schedule
from ..models.ponder.control_net import ControlNetConfig, MadeFor
from ..models.ponder.loading import save_control_net
from ..models.precision import training_type
from .dataset import Dataset, Encoders
from .examples import find_examples
from .flow import FluxParts
from .job import Job, Outcome
from .objectives import DROPOUT
from .ponder import KINDS_PER_BATCH, PonderBatch, PonderObjective, new_control_net
from .progress import Watcher


def bucket(size: Size, side: int) -> Size:
    """Return the canvas of area side², at the nearest of Infinity's 15 aspect ratios."""
    return MadeFor(side=side).canvas(Schedule.nearest(size[0] / size[1], "1M").reference)


def _config(
    flux: Mapping[str, Tensor], kinds: Sequence[str], side: int, selector_width: int
) -> ControlNetConfig:
    width, context_width = flux["txt_in.weight"].shape
    head_size = len(flux["double_blocks.0.img_attn.norm.key_norm.scale"])
    if selector_width % head_size:
        raise ValueError(f"The selector's width must be a multiple of {head_size}, a head's size.")
    return ControlNetConfig(
        width=width,
        head_size=head_size,
        hidden=len(flux["double_blocks.0.img_mlp.0.weight"]),
        context_width=context_width,
        pooled_width=flux["vector_in.in_layer.weight"].shape[1],
        kinds=tuple(kinds),
        aligned=True,
        zero_output=True,
        selector_width=(selector_width or width) if len(kinds) > 1 else 0,
        made_for=MadeFor(side=side, text_tokens=0),
    )


def train_ponder(
    parts: FluxParts, kinds: Sequence[str], job: Job, watcher: Watcher, selector_width: int = 0
) -> Outcome:
    """Train a control net for some kinds of condition. A `selector_width` of 0 is FLUX's own."""
    with job.claimed():
        examples, device = find_examples(job.data, kinds), PartialState().device
        compute, flux = training_type(device), parts.denoiser.tensors()
        config = _config(flux, kinds, parts.side, selector_width)

        def read(prompt: str) -> dict[str, Tensor]:
            context, pooled = parts.read(prompt)
            return {"context": context.to(compute), "pooled": pooled.to(compute)}

        encoders = Encoders(
            canvas=partial(bucket, side=parts.side),
            text=read,
            picture=parts.encode,
            condition=lambda hint: (255 * hint).round().byte(),
            draw=lambda text, seed: parts.draw(parts.read(text), (parts.side,) * 2, seed, device),
        )
        data = Dataset(examples, kinds, encoders, job.depth, job.cache, watcher.status)
        config = replace(config, preprocessors=data.preprocessors)
        parts.release()
        torch.manual_seed(job.recipe.seed)
        net = new_control_net(config, flux, compute)
        objective = PonderObjective(net, parts.denoiser.requires_grad_(False))
        del flux

        def gather(members: list[int], texts: list[int], chosen: Sequence[str]) -> PonderBatch:
            pictures, prompts = [data.picture(i) for i in members], [data.text(i) for i in texts]

            def joined(rows: list[dict[str, Tensor]], name: str) -> Tensor:
                return torch.cat([row[name] for row in rows])

            maps = (Condition(kind, clean_picture(joined(pictures, kind))) for kind in chosen)
            tensors = (
                joined(pictures, "latent"),
                joined(prompts, "context"),
                joined(prompts, "pooled"),
            )
            latents, context, pooled = (x.to(device, torch.float32) for x in tensors)
            return PonderBatch(latents, context, pooled, ConditionSet(tuple(maps)))

        def batch_at(index: int) -> PonderBatch:
            members = data.members(index, job.recipe.piece_size, job.recipe.seed)
            texts = [-1 if torch.rand(()) < DROPOUT else member for member in members]
            return gather(
                members, texts, [kinds[i] for i in torch.randperm(len(kinds))[:KINDS_PER_BATCH]]
            )

        def sample() -> Tensor:
            _, context, pooled, given = gather([0], [0], kinds)
            picture = parts.draw(
                (context, pooled), data.canvases[0], 0, device, (net.eval(), given)
            )
            net.train()
            parts.release()
            return torch.cat(
                [*(condition.image for condition in given.conditions), picture], dim=-1
            )

        recipe, save = job.recipe, partial(save_control_net, net=net)
        optimizer = torch.optim.AdamW(net.parameters(), recipe.learning_rate, recipe.betas)
        identity = asdict(config) | {"data": data.identity, "flux": parts.name}
        return job.run(objective, optimizer, batch_at, identity, save, sample, watcher)
