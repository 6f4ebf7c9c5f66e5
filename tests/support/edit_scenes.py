"""Sources for the editing tests, and a measure of the colour that they ask for."""

import torch
import torch.nn.functional as F

from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene

SCENE, OTHER = (draw_scene(FIRST_UNSEEN + index) for index in (2, 9))
BLUE, SUBJECT = SCENE.caption.replace("red", "blue"), SCENE.subject.float()


def textured(size):
    """Return patches of dull colour with a grain, which the demo's VAE cannot reproduce."""
    patches = F.interpolate(torch.rand(1, 3, 12, 12), size, mode="bilinear")
    return 0.2 + 0.4 * patches + 0.2 * torch.rand(size)


def is_blue(pixels):
    return (pixels[2] > pixels[:2].amax(0) + 0.3).float().mean()
