"""The demo Infinity's figures: its adapters, several conditions at once, and editing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ...kernels import conditions, measures
from ...models import demo
from ...models.checkpoints import read_checkpoint
from ...models.conditions import Condition, ConditionSet
from ...models.depth import DepthEstimator
from ...models.generation import NO_CONDITIONS, VARModel, generate
from ...models.infinity.source import Source
from ...models.infinity.speed import SPEEDS
from ...models.precision import FULL
from ...models.preprocess import fidelity
from ...models.request import Request
from ...models.runtime import Runtime
from ...models.scaleweaver.adapter import load_adapter
from ...models.scaleweaver.control import Control
from ..report import print_table, save_sheet, ssim
from .pool import condition_map
from .scenes import COLOURS, Scene, unseen_scenes

VAR_POLICIES = ("content", "blend", "sum")


def colour_is_right(picture: Tensor, scene: Scene) -> bool:
    """Tell whether, of all object colours, the prompt's is nearest to the subject's median."""
    median = picture[:, scene.subject].median(dim=1).values
    # Shading leaves objects at about 85% of their colour.
    distances = (0.85 * torch.tensor(list(COLOURS.values())) - median).norm(dim=1)
    return list(COLOURS)[distances.argmin()] == scene.colour


class VARStudy:
    """Generates one picture per unseen scene, from its caption, at the default settings."""

    def __init__(self, models: Path, count: int, sheets: Path) -> None:
        self.models, self.sheets = models, sheets
        self.scenes = unseen_scenes(count)
        self.truth = torch.cat([scene.picture for scene in self.scenes])
        self.model = VARModel(demo.load_backbone(models, FULL))
        self.left = (torch.arange(128) < 64).float().expand(1, 1, 128, 128)

    def maps(self, kind: str) -> Tensor:
        """Return every scene's map of a kind."""
        return torch.cat([condition_map(scene, kind) for scene in self.scenes])

    def control(self, kind: str) -> Control:
        """Return a demo adapter, with no image yet."""
        checkpoint = read_checkpoint(self.models / demo.adapter_file(kind))
        return Control(load_adapter(checkpoint, self.model.backbone.transformer))

    def draw(
        self,
        given: ConditionSet = NO_CONDITIONS,
        source: Source | None = None,
        prompt: Callable[[Scene], str] = lambda scene: scene.caption,
        speed: str = Request.speed,
    ) -> Tensor:
        """Return the pictures. Conditions and sources hold one entry per scene."""
        kinds = {condition.kind for condition in given.conditions}
        model, pictures = replace(self.model, controls=tuple(map(self.control, kinds))), []
        for index, scene in enumerate(self.scenes):
            own = replace(given, conditions=tuple(c.for_picture(index) for c in given.conditions))
            start = source.for_picture(index) if source else None
            if start and start.prompt:
                start = replace(start, prompt=scene.caption)
            request = Request(prompt(scene), seed=index, speed=speed)
            pictures.append(
                generate(replace(model, source=start), request, Runtime(), own).pictures
            )
        return torch.cat(pictures)

    @cached_property
    def uncontrolled(self) -> Tensor:
        """The pictures of the backbone alone."""
        return self.draw()

    def colour_share(self, pictures: Tensor, scenes: Sequence[Scene] = ()) -> float:
        """Return the share of pictures whose subject has the prompt's colour."""
        right = list(map(colour_is_right, pictures, scenes or self.scenes))
        return sum(right) / len(right)

    @torch.no_grad()
    def adapters(self, kinds: Sequence[str] = demo.ADAPTER_KINDS) -> None:
        """Each adapter against the same model without it."""
        depth = DepthEstimator.load(self.models / demo.DEPTH) if "depth" in kinds else None
        rows, sheet = [], dict[str, Tensor]()
        for kind in kinds:
            maps = self.maps(kind)
            drawn = self.draw(ConditionSet((Condition(kind, maps),)))
            scored = [fidelity(kind, x, maps, depth=depth) for x in (self.uncontrolled, drawn)]
            scores = [result.scores.mean().item() for result in scored]
            rows.append([kind, scored[0].measure, *scores, self.colour_share(drawn)])
            sheet |= {f"{kind}\nmap": maps, f"with the\n{kind} adapter": drawn}
            if kind == "canny":
                lines = {"edge map": maps, "with the\nadapter": drawn, "without": self.uncontrolled}
                save_sheet(self.sheets / "canny.jpg", lines)
        print_table(["Adapter", "Measure", "Without", "With", "Colour right"], rows)
        save_sheet(self.sheets / "adapters.jpg", sheet)

    def speeds(self) -> None:
        """What each preset costs against the exact picture of the same seed, with edge control."""
        edges = self.maps("canny")
        drawn = {x: self.draw(ConditionSet((Condition("canny", edges),)), speed=x) for x in SPEEDS}
        rows = []
        for speed, pictures in drawn.items():
            psnr = measures.psnr(pictures, drawn["exact"])
            rows.append([speed, psnr, fidelity("canny", pictures, edges).scores.mean().item()])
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
                drawn = self.draw(ConditionSet(given[start:stop], policy=policy))
                row += [
                    fidelity("canny", drawn, edges).scores.mean().item(),
                    ssim(drawn, self.truth),
                ]
                sheet.setdefault(name, drawn)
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
        drawn = self.draw(ConditionSet(pair))
        found = conditions.canny(drawn)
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
        sheet = {"canny,\nleft mask": edges, "sketch,\nright mask": pair[1].image, "result": drawn}
        save_sheet(self.sheets / "conflict.jpg", sheet)

    def editing(self) -> None:
        """Likeness to the source by the number of forced scales, and edits of its colour."""
        scales = len(self.model.backbone.quantiser((1, 1)).schedule)
        drawn = [self.draw(source=Source(self.truth, 1 - k / scales)) for k in range(scales + 1)]
        rows: list[list[object]] = [
            [k, measures.squared_error(x, self.truth).mean().item(), ssim(x, self.truth)]
            for k, x in enumerate(drawn)
        ]
        print_table(["Forced scales", "MSE", "SSIM"], rows)

        def recoloured(scene: Scene) -> Scene:
            colour = next(c for c in ("red", "green", "blue") if c not in scene.caption)
            return replace(
                scene, colour=colour, caption=scene.caption.replace(scene.colour, colour)
            )

        def recolour(source: Source) -> Tensor:
            return self.draw(source=source, prompt=lambda scene: recoloured(scene).caption)

        subjects = torch.stack([scene.subject for scene in self.scenes])[:, None].float()
        edits = {
            "prompt edit": recolour(Source(self.truth, prompt="each scene's caption")),
            "inpainting": recolour(Source(self.truth, mask=subjects)),
        }
        targets = list(map(recoloured, self.scenes))
        rows = [
            [name, self.colour_share(x, targets), ssim(x, self.truth)] for name, x in edits.items()
        ]
        print_table(["Edit", "Subject has the new colour", "SSIM"], rows)
        sheet = {
            "source": self.truth,
            "variation": self.draw(source=Source(self.truth)),
            "from its\npalette": self.draw(source=Source(self.maps("palette"))),
            "from its blur": self.draw(source=Source(self.maps("blur"), 0.4)),
            "outpainting\nthe right half": self.draw(
                source=Source(self.truth * self.left + (1 - self.left) / 2, mask=1 - self.left)
            ),
        }
        save_sheet(self.sheets / "editing.jpg", sheet | edits)
