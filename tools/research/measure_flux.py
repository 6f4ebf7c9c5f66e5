"""The demo FLUX's figures: every selection policy on unseen scenes."""

from pathlib import Path

import torch
from torch import Tensor

from ponderweaver import demo
from ponderweaver.conditions.filters import PREPROCESSORS
from ponderweaver.conditions.geometry import Size
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.conditions.selection_sheet import selection_map
from ponderweaver.conditions.sets import Condition, ConditionSet
from ponderweaver.demo.scenes import unseen_scenes
from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.models.infinity.loading import load_vae
from ponderweaver.models.infinity.text import TextEncoder
from ponderweaver.models.pixelponder.control_net import ControlNet
from ponderweaver.models.pixelponder.loading import load_control_net
from ponderweaver.models.pixelponder.miniature import LATENT_GAIN, SIDE, flux_prompts
from ponderweaver.pipelines.control_net_runner import ControlNetRunner
from ponderweaver.training.pixelponder.flow import euler
from ponderweaver.training.pixelponder.partial_maps import band
from ponderweaver.training.report import print_table, save_sheet
from ponderweaver.training.similarity import ssim

from .flux import FluxFactory
from .pixelponder_variants import FourierRunner, RandomRunner
from .pool import condition_map

STEPS, FEW_STEPS = 12, 4
PARTED_KINDS = ("canny", "depth", "soft_edge")


class FluxStudy:
    """Samples one image per unseen scene with Euler steps, at the nodes' default strength."""

    def __init__(self, models: Path, new_flux: FluxFactory, count: int, sheets: Path) -> None:
        self.models, self.sheets = models, sheets
        self.scenes = unseen_scenes(count)
        self.truth = torch.cat([scene.image for scene in self.scenes])
        checkpoint = read_checkpoint(models / demo.FLUX)
        self.flux = new_flux(checkpoint.settings["shape"], checkpoint.tensors)
        self.vae = load_vae(read_checkpoint(models / demo.VAE))
        text = TextEncoder.load(models / demo.FLUX_TEXT_ENCODER, torch.float32)
        self.prompts = flux_prompts(text, [scene.caption for scene in self.scenes])

    def conditions(self, parted: bool) -> tuple[Condition, ...]:
        """Return the four conditions. If `parted`, each but pose shows its own third of a scene."""
        made = []
        for index, kind in enumerate((*PARTED_KINDS, "pose")):
            maps = torch.cat([condition_map(scene, kind) for scene in self.scenes])
            if parted and kind in PARTED_KINDS:
                starts = [(index + scene) % 3 / 3 for scene in range(len(maps))]
                thirds = torch.stack([band((SIDE, SIDE), 0, x, x + 1 / 3) for x in starts])[:, None]
                maps = maps * thirds
            made.append(Condition(kind, maps))
        return tuple(made)

    def noise(self, cells: Size = (16, 16)) -> Tensor:
        """Return the noise that every row of a table starts from."""
        torch.manual_seed(0)
        return torch.randn(len(self.scenes), 16, *cells)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of latents in FLUX's scaled space."""
        return torch.cat([self.vae.decode(part / LATENT_GAIN) for part in latents.split(10)])

    def edge_f1(self, images: Tensor, truth: Tensor | None = None) -> float:
        """Return how well the images' edges match the scenes'."""
        edges = PREPROCESSORS["canny"](self.truth if truth is None else truth)
        return fidelity("canny", images, edges).scores.mean().item()

    @torch.no_grad()
    def generate(
        self,
        net: ControlNet,
        given: ConditionSet,
        rule: type[ControlNetRunner] = ControlNetRunner,
        steps: int = STEPS,
        cells: Size = (16, 16),
    ) -> tuple[Tensor, Tensor | None]:
        """Return the images, and the shares of the middle step."""
        noise = self.noise(cells)
        runner = rule(net, given, noise) if given.conditions else None
        latents, shares = euler(self.flux, noise, self.prompts, runner, steps)
        return self.decode(latents), shares[steps // 2] if shares else None

    def policies(self, file: Path) -> None:
        """Print every policy's scores with a control net that has a selector."""
        net = load_control_net(read_checkpoint(file))
        every = slice(None)
        cases: list[tuple[str, slice, str, type[ControlNetRunner]]] = [
            ("no control", slice(0), "auto", ControlNetRunner)
        ]
        cases += [
            (f"{kind} alone", slice(index, index + 1), "first", ControlNetRunner)
            for index, kind in enumerate((*PARTED_KINDS, "pose"))
        ]
        cases += [
            (policy, every, policy, ControlNetRunner) for policy in ("first", "content", "blend")
        ]
        cases += [("random", every, "first", RandomRunner)]
        cases += [("learned", every, "learned", ControlNetRunner)]
        cases += [("learned, with the Fourier correction", every, "learned", FourierRunner)]

        parted, whole = self.conditions(True), self.conditions(False)
        sheet = {"conditions": torch.stack([c.image for c in parted]).amax(0)}
        rows = []
        for name, part, policy, rule in cases:
            row: list[object] = [name]
            for given in (parted, whole):
                generated, shares = self.generate(
                    net, ConditionSet(given[part], policy=policy), rule
                )
                row += [ssim(generated, self.truth), self.edge_f1(generated)]
                if given is parted and name in ("first", "content", "learned"):
                    if name == "learned" and shares is not None:
                        kinds = [condition.kind for condition in given]
                        sheet["learned:\nselection"] = selection_map(shares, kinds, (128, 128))
                    sheet[name] = generated
            rows.append(row)
        print_table(["Policy", "Thirds: SSIM", "Edge F1", "Whole maps: SSIM", "Edge F1"], rows)
        save_sheet(self.sheets / f"{file.stem}.jpg", sheet | {"the scene": self.truth})
