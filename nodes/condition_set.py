"""The node that builds a condition set."""

from typing import Any

import numpy as np
from comfy_api.latest import io
from torch import Tensor

from ..conditions.kinds import KINDS
from ..conditions.maps import load_condition
from ..conditions.sets import NO_CONDITIONS, PATCH_SIZES, POLICIES, ConditionSet
from ..pipelines.request import parse_per_scale
from . import schema
from .host import tensors


class MultiConditionPatchAdapter(schema.KindNode):
    """Adds one condition to a set, for any of the control nodes. Chain it for more."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Image.Input("image", tooltip="The condition map; one, or one per image."),
            schema.choice(
                "kind", KINDS, "What the map shows. HED is soft_edge, and OpenPose is pose."
            ),
            schema.number(
                "weight",
                1.0,
                10,
                "Its share of the patches or steps that other conditions also cover. Under sum, "
                "which shares nothing out, it multiplies the strength.",
            ),
            *schema.denoising_range_inputs(" On Infinity it is a share of the scales."),
            schema.choice(
                "patch_size",
                ["auto", *map(str, PATCH_SIZES)],
                "For the whole set: 2 chooses per token, 4 and 8 per larger square. "
                "auto keeps the earlier nodes' choice, or else 2.",
                advanced=True,
            ),
            schema.choice(
                "policy",
                POLICIES,
                "For the whole set: how patches are chosen. auto keeps the earlier "
                "nodes' choice, or else takes the best for the model.",
            ),
            schema.count(
                "rounds",
                0,
                0,
                512,
                "Rounds of the learned policy, up to one per row of patches. 0 keeps "
                "the earlier nodes' choice, or else the control net's own.",
                advanced=True,
            ),
            io.Mask.Input("mask", optional=True, tooltip="It acts only where this is white."),
            schema.ConditionsType.Input("conditions", optional=True, tooltip="The set so far."),
            schema.invert_input(advanced=True),
            schema.number(
                "strength",
                1.0,
                4.0,
                "How strongly it steers wherever it is followed. A weaker condition also yields "
                "some of its share to the others. 0 bypasses it.",
                optional=True,
            ),
            schema.text(
                "strength_curve",
                "Factors on the strength, spread from the first step or scale to the last. "
                "'1 1 0' fades it out over the second half.",
                optional=True,
                advanced=True,
            ),
        ]
        outputs = [schema.ConditionsType.Output(display_name="conditions")]
        return schema.node(cls, "Multi-Condition Patch Adapter", inputs, outputs)

    @classmethod
    def execute(
        cls,
        image: Tensor,
        kind: str,
        patch_size: str,
        policy: str,
        rounds: int,
        conditions: ConditionSet = NO_CONDITIONS,
        invert: str = "auto",
        strength: float = 1.0,
        strength_curve: str = "",
        **settings: Any,
    ) -> io.NodeOutput:
        curve = np.ravel(parse_per_scale(strength_curve.strip() or "1", "strength_curve"))
        settings["strength"] = (strength * curve).tolist()
        added = load_condition(kind, **tensors.map_arguments(image, invert), **settings)
        return io.NodeOutput(
            ConditionSet(
                (*conditions.conditions, added),
                conditions.patch_size if patch_size == "auto" else int(patch_size),
                conditions.policy if policy == "auto" else policy,
                rounds or conditions.rounds,
            )
        )
