"""Computes an Infinity parity case's outputs through the pack's loader, sampler and objective."""

import json

import torch
from safetensors.torch import load_file

from ponderweaver.kernels.bits import bit_probability, log_odds
from ponderweaver.models.infinity.block import Residual
from ponderweaver.models.infinity.loading import load_transformer, load_vae
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import Schedule
from ponderweaver.models.precision import FULL
from ponderweaver.pipelines.editing import Edit
from ponderweaver.pipelines.guidance import guidance_branches, per_scale
from ponderweaver.pipelines.sampling import ScalePredictor, sample
from ponderweaver.training.scaleweaver.loss import (
    bitwise_loss,
    scale_weights,
    teacher_forced_logits,
)
from weights import model_keys, synthetic_checkpoint, uniform


class RecordingPredictor(ScalePredictor):
    """Keeps every scale's guided logits, those of forced scales too."""

    recorded = ()

    def run(self, span, tokens):
        x = super().run(span, tokens)
        parts = zip(*(part.split(span.sizes, 1) for part in x[:2]), strict=True)
        for scale, own in zip(span.scales, parts, strict=True):
            self.recorded += (self.guide(scale, Residual(*own, x.gate)),)
        return x


class InfinityCase:
    def __init__(self, folder, name, device="cpu", precision=FULL):
        self.folder, self.device, self.precision = folder, torch.device(device), precision
        self.index = json.loads((folder / "cases.json").read_text())
        self.case = self.index["cases"][name]
        self.settings, self.inputs = self.case["settings"], self.case["inputs"]
        self.expected = load_file(folder / self.case["file"])
        if "ratio" in self.settings:
            self.schedule = Schedule.nearest(float(self.settings["ratio"]), self.settings["budget"])
            config = self.index["models"][self.case["transformer"]]["config"]
            self.quantiser = Quantiser(self.schedule, 2 if config["patchify"] else 1)
            self.channels = config["bits"]

    @torch.no_grad()
    def outputs(self):
        return {name: x.cpu() for name, x in getattr(self, self.case["kind"])().items()}

    def model(self, part, load):
        keys = model_keys(self.case[part], self.folder)
        checkpoint = synthetic_checkpoint(keys, self.index["salt"], self.precision.compute)
        return load(checkpoint, self.precision).to(self.device)

    def input(self, name):
        return uniform(self.inputs[name]).to(self.device)

    def grids(self, name):
        specs = self.inputs.get(name, [])
        return [uniform(spec).permute(2, 0, 1)[None].to(self.device) for spec in specs]

    def stored(self, tokens, first_scale=0):
        scales = tokens[0].split(self.schedule.sizes[first_scale:])
        return torch.cat([x[:: self.settings["token_step"]] if len(x) > 20 else x for x in scales])

    def image(self, vae, latent):
        step = self.settings["pixel_step"]
        return (2 * vae.decode(latent) - 1)[0, :, ::step, ::step]

    def decoded(self, vae, latent):
        step = self.settings["latent_step"]
        return {"quantized": latent[0, :, ::step, ::step], "image": self.image(vae, latent)}

    def sampled(self, top_p):
        """Return each scale's logits over its temperature, and the final latent."""
        transformer, scales = self.model("transformer", load_transformer), len(self.schedule)
        text = self.input("text")
        has_negative = "negative" in self.inputs
        negative = self.input("negative") if has_negative else transformer.unconditional(len(text))
        guidance = per_scale(self.settings["cfg"], scales, "cfg")
        temperatures = per_scale(self.settings["tau"], scales, "tau")
        branches = guidance_branches(text, negative, guidance, [1] * scales)
        predictor = RecordingPredictor(transformer, self.quantiser, branches, self.device)
        # The last scale's bits feed no logits. Leaving them free makes the sampler run every scale.
        bits = [grid >= 0 for grid in self.grids("forced_bits")][: scales - 1]
        *_, latent = sample(predictor, self.channels, temperatures, top_p, 0, Edit(bits, len(bits)))
        logits = [x / tau for x, tau in zip(predictor.recorded, temperatures, strict=True)]
        return torch.cat(logits, dim=1), latent

    def forced(self):
        return {"logits": self.stored(self.sampled(0)[0])}

    def greedy(self):
        logits, latent = self.sampled(top_p=0.5)
        return {"bits": log_odds(logits)[0] > 0} | self.decoded(self.model("vae", load_vae), latent)

    def encode(self):
        vae, transformer = self.model("vae", load_vae), self.model("transformer", load_transformer)
        coarse = self.input("image_coarse").repeat_interleave(16, 1).repeat_interleave(16, 2)
        latent = vae.encode((0.75 * coarse + 0.25 * self.input("image_fine") + 1)[None] / 2)
        inputs, bits = self.quantiser.teacher_forcing(latent)
        span = transformer.span(self.schedule, range(len(self.schedule)), self.device)
        logits = teacher_forced_logits(transformer, inputs, [self.input("text")], span)
        flips = [(noise + 1) / 2 < self.settings["flip_rate"] for noise in self.grids("flip_noise")]
        corrected = self.quantiser.teacher_forcing(latent, lambda scale, own: own ^ flips[scale])
        *_, last = self.quantiser.quantise(latent)
        return self.decoded(vae, last.accumulated) | {
            "latent": latent[0],
            "bits": bits[0],
            "next_inputs": self.stored(inputs, 1),
            "logits": self.stored(logits),
            "scale_weights": scale_weights(self.schedule),
            "loss": bitwise_loss(logits, bits, self.schedule)[None],
            "corrected_inputs": self.stored(corrected[0], 1),
            "corrected_bits": self.stored(corrected[1]),
        }

    def autoencoder(self):
        vae = self.model("vae", load_vae)
        latent = vae.encode((self.input("image")[None] + 1) / 2)[0]
        return {"image": self.image(vae, self.input("latent")[None]), "latent": latent}

    def top_p(self):
        logits = self.settings["gain"] * self.input("logits")
        return {"p_one": bit_probability(logits, self.settings["top_p"])[:, 0]}
