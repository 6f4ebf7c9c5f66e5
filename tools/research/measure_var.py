"""The demo Infinity's figures: its adapters, and several conditions at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ponderweaver import demo
from ponderweaver.conditions import filters, measures
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.conditions.sets import NO_CONDITIONS, Condition, ConditionSet
from ponderweaver.demo.scenes import COLOURS, Scene, unseen_scenes
from ponderweaver.models.depth import DepthEstimator
from ponderweaver.pipelines.control import Control
from ponderweaver.pipelines.infinity import InfinityPipeline
from ponderweaver.pipelines.request import Request
from ponderweaver.pipelines.speed import SPEEDS
from ponderweaver.training.report import print_table, save_sheet
from ponderweaver.training.similarity import ssim

from .pool import condition_map

VAR_POLICIES = ("content", "blend", "sum")


def colour_is_right(image: Tensor, scene: Scene) -> bool:
    """Tell whether, of all object colours, the prompt's is nearest to the subject's median."""
    median = image[:, scene.subject].median(dim=1).values
    # Shading leaves objects at about 85% of their colour.
    distances = (0.85 * torch.tensor(list(COLOURS.values())) - median).norm(dim=1)
    return list(COLOURS)[distances.argmin()] == scene.colour


class VARStudy:
    """Generates one image per unseen scene, from its caption, at the default settings."""

    def __init__(self, models: Path, count: int, sheets: Path) -> None:
        self.models, self.sheets = models, sheets
        self.scenes = unseen_scenes(count)
        self.truth = torch.cat([scene.image for scene in self.scenes])
        self.model = InfinityPipeline.load(models / demo.TRANSFORMER, precision="fp32")
        self.left = (torch.arange(128) < 64).float().expand(1, 1, 128, 128)

    def maps(self, kind: str) -> Tensor:
        """Return every scene's map of a kind."""
        return torch.cat([condition_map(scene, kind) for scene in self.scenes])

    def control(self, kind: str) -> Control:
        """Return a demo adapter, with no image yet."""
        return self.model.with_adapter(kind).controls[0]

    def generate(self, given: ConditionSet = NO_CONDITIONS, speed: str = Request.speed) -> Tensor:
        """Return the images. Conditions hold one entry per scene."""
        kinds = {condition.kind for condition in given.conditions}
        model, images = replace(self.model, controls=tuple(map(self.control, kinds))), []
        for index, scene in enumerate(self.scenes):
            own = replace(given, conditions=tuple(c.for_image(index) for c in given.conditions))
            images.append(model(scene.caption, conditions=own, seed=index, speed=speed).tensors)
        return torch.cat(images)

    @cached_property
    def uncontrolled(self) -> Tensor:
        """The images of the backbone alone."""
        return self.generate()

    def colour_share(self, images: Tensor) -> float:
        """Return the share of images whose subject has the prompt's colour."""
        right = list(map(colour_is_right, images, self.scenes))
        return sum(right) / len(right)

    @torch.no_grad()
    def adapters(self, kinds: Sequence[str] = demo.ADAPTER_KINDS) -> None:
        """Each adapter against the same model without it."""
        depth = DepthEstimator.load(self.models / demo.DEPTH) if "depth" in kinds else None
        rows, sheet = [], dict[str, Tensor]()
        for kind in kinds:
            maps = self.maps(kind)
            generated = self.generate(ConditionSet((Condition(kind, maps),)))
            scored = [fidelity(kind, x, maps, depth=depth) for x in (self.uncontrolled, generated)]
            scores = [result.scores.mean().item() for result in scored]
            rows.append([kind, scored[0].measure, *scores, self.colour_share(generated)])
            sheet |= {f"{kind}\nmap": maps, f"with the\n{kind} adapter": generated}
            if kind == "canny":
                lines = {
                    "edge map": maps,
                    "with the\nadapter": generated,
                    "without": self.uncontrolled,
                }
                save_sheet(self.sheets / "canny.jpg", lines)
        print_table(["Adapter", "Measure", "Without", "With", "Colour right"], rows)
        save_sheet(self.sheets / "adapters.jpg", sheet)

    def speeds(self) -> None:
        """What each preset costs against the exact image of the same seed, with edge control."""
        edges = self.maps("canny")
        generated = {
            x: self.generate(ConditionSet((Condition("canny", edges),)), speed=x) for x in SPEEDS
        }
        rows = []
        for speed, images in generated.items():
            psnr = measures.psnr(images, generated["exact"])
            rows.append([speed, psnr, fidelity("canny", images, edges).scores.mean().item()])
        print_table(["Speed", "PSNR", "Edge F1"], rows)

    def routing(self) -> None:
        """Two conditions that each show half of the scene; then two, and four, whole ones."""
        edges, rows = self.maps("canny"), []
        four = tuple(
            Condition(kind, self.maps(kind)) for kind in ("canny", "depth", "sketch", "grey")
        )
        halves = (
            Condition("canny", edges * self.left),
            Condition("depth", four[1].image * (1 - self.left)),
        )
        sheet = {"canny left,\ndepth right": halves[0].image + halves[1].image}
        cases = [(f"{halves[i].kind} alone", i, i + 1, "auto") for i in range(2)]
        for name, start, stop, policy in cases + [(x, 0, len(four), x) for x in VAR_POLICIES]:
            row: list[object] = [name]
            for given in (halves, four[:2], four):
                generated = self.generate(ConditionSet(given[start:stop], policy=policy))
                row += [
                    fidelity("canny", generated, edges).scores.mean().item(),
                    ssim(generated, self.truth),
                ]
                sheet.setdefault(name, generated)
            rows.append(row)
        header = ["Halves: F1", "SSIM", "Two whole: F1", "SSIM", "Four whole: F1", "SSIM"]
        print_table(["Conditions", *header], rows)
        save_sheet(self.sheets / "routing.jpg", sheet)

    def conflict(self) -> None:
        """One scene's edges masked to the left, and another scene's sketch masked to the right."""
        edges = self.maps("canny")
        pair = (
            Condition("canny", edges, mask=self.left),
            Condition("sketch", self.maps("sketch").roll(1, 0), mask=1 - self.left),
        )
        generated = self.generate(ConditionSet(pair))
        found = filters.canny(generated)
        rows = [
            [
                name,
                *(
                    measures.edge_f1(found * half, x * half).mean().item()
                    for x in (edges, edges.roll(1, 0))
                ),
            ]
            for name, half in (("left", self.left), ("right", 1 - self.left))
        ]
        print_table(["Half", "F1 with the left's scene", "F1 with the right's scene"], rows)
        sheet = {
            "canny,\nleft mask": edges,
            "sketch,\nright mask": pair[1].image,
            "result": generated,
        }
        save_sheet(self.sheets / "conflict.jpg", sheet)
