"""Demo scenes as a folder of files, laid out as a user's training data is."""

from pathlib import Path

from ...models.files import write_picture
from .scenes import draw_scene


def write_scenes(folder: Path, seeds: range) -> Path:
    """Write the scenes that are not there yet: pictures, captions, and depth and pose maps."""
    for seed in seeds:
        if not (folder / f"{seed}.png").exists():
            scene = draw_scene(seed)
            write_picture(folder / "depth" / f"{seed}.png", scene.depth[0])
            write_picture(folder / "pose" / f"{seed}.png", scene.pose[0])
            (folder / f"{seed}.txt").write_text(scene.caption)
            write_picture(folder / f"{seed}.png", scene.picture[0])
    return folder
