"""Mutation testing: breaks one behaviour at a time in a copy of the tree, and runs its tests.

`make mutate` applies them all; given words as arguments, it applies those whose names hold one.
The status is 1 if any survives. It forks, so it does not run on Windows.
"""

import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Imported once, before the forks, because they take longer than the tests.
LIBRARIES = ("torch", "transformers.models.t5.modeling_t5", "peft", "accelerate", "scipy.ndimage")
NODES, TRAINING = "tests/nodes/test_settings.py", "tests/training/test_regularisation.py"
UNION = "tests/nodes/test_set_control.py"


class Mutation(NamedTuple):
    """A text to replace in a file, and the pytest selection that must then fail."""

    name: str
    file: str
    old: str
    new: str
    test: str


def node_case(name: str) -> str:
    """Return the selection of one case in the table of node inputs."""
    return f"{NODES}::test_an_input_has_its_effect[{name}]"


MUTATIONS = (
    Mutation(
        "adapter strength",
        "pipelines/control_plan.py",
        "control.strength * gain",
        "gain",
        node_case("ApplyReferenceAttention:strength"),
    ),
    Mutation(
        "start, on Infinity",
        "conditions/sets.py",
        "low <= now <= high",
        "now <= high",
        node_case("ApplyReferenceAttention:start"),
    ),
    Mutation(
        "start, on FLUX",
        "conditions/sets.py",
        "time(self.start)",
        "time(0.0)",
        node_case("PonderSampler:start"),
    ),
    Mutation(
        "base branch reads the map",
        "pipelines/control_plan.py",
        "(False, self.black)",
        "(False, self.latents[index])",
        "tests/pipelines/test_generation.py::test_the_base_branch_reads_a_black_condition",
    ),
    Mutation(
        "base branch reads white",
        "pipelines/control_plan.py",
        "black = torch.zeros(",
        "black = torch.ones(",
        "tests/pipelines/test_generation.py::test_the_base_branch_reads_a_black_condition",
    ),
    Mutation(
        "negative prompt",
        "pipelines/generation.py",
        "if request.negative.strip():",
        "if False:",
        node_case("ScaleWeaverSampler:negative"),
    ),
    Mutation(
        "top-p",
        "pipelines/sampling.py",
        ", top_p)",
        ", 0.97)",
        node_case("ScaleWeaverSampler:top_p"),
    ),
    Mutation(
        "temperature",
        "pipelines/sampling.py",
        "max(temperature, MIN_TEMPERATURE)",
        "0.5",
        node_case("ScaleWeaverSampler:temperature"),
    ),
    Mutation(
        "inpainting gate",
        "pipelines/editing.py",
        "if self.gate is None:",
        "if True:",
        "tests/pipelines/test_inpainting.py::test_inpainting_keeps_the_latent_outside_the_mask",
    ),
    Mutation(
        "editing: colour match",
        "pipelines/tiles.py",
        "generated + correction - detail",
        "generated - detail",
        "tests/pipelines/test_crops.py::test_a_colour_shift_and_a_seam_are_corrected",
    ),
    Mutation(
        "editing: padding fill",
        "pipelines/tiles.py",
        "placed if padding is None else",
        "placed if True else",
        "tests/pipelines/test_outpainting.py::test_outpainting_continues_the_background",
    ),
    Mutation(
        "editing: own pixels",
        "pipelines/tiles.py",
        "weight * resize_mask(changed, frame.size)",
        "weight",
        "tests/pipelines/test_prompt_edits.py::test_a_prompt_edit_changes_only_what_the_prompts_disagree_on",
    ),
    Mutation(
        "sparse: edges stay in",
        "pipelines/sparsity.py",
        "needed.float() + inside - 1",
        "inside.float() - 1",
        "tests/pipelines/test_speed.py::test_tokens_on_a_conditions_edges_run",
    ),
    Mutation(
        "sparse: the mask's tokens",
        "pipelines/sparsity.py",
        "needed.float() + inside - 1",
        "needed.float()",
        "tests/pipelines/test_speed.py::test_inpainting_runs_the_masks_tokens_and_few_others",
    ),
    Mutation(
        "sparse: places of the cached keys",
        "models/infinity/sparse_range.py",
        " = places.cached[self.tokens] = ",
        " = ",
        "tests/models/infinity/test_sparse_range.py",
    ),
    Mutation(
        "gated Reference Attention",
        "models/scaleweaver/reference.py",
        "rows + tokens.start",
        "rows",
        "tests/pipelines/test_speed.py::test_reference_attention_runs_only_where_its_gate_is_open",
    ),
    Mutation(
        "int8: the MLP's activation",
        "models/infinity/block.py",
        'self.fc1(x), "gelu_tanh")',
        "self.fc1(x))",
        "tests/models/test_int8.py::test_an_adapter_steers_the_8_bit_demo",
    ),
    Mutation(
        "editing: style attention",
        "models/infinity/block.py",
        "if paired:",
        "if False:",
        "tests/pipelines/test_style.py::test_the_styled_stream_attends_with_the_plain_streams_queries_and_keys",
    ),
    Mutation(
        "editing: touch-up detail",
        "pipelines/source.py",
        "min(1, (1 - self.mask_strength) / (1 - TOUCH_UP))",
        "0",
        "tests/pipelines/test_inpainting.py::test_a_light_touch_up_does_not_show_the_vaes_error",
    ),
    Mutation(
        "editing: squared drops",
        "pipelines/editing.py",
        ".square()",
        "",
        "tests/pipelines/test_prompt_edits.py::test_a_prompt_edits_gate_ignores_slight_drops_and_widens_with_strength",
    ),
    Mutation(
        "editing: room for a shape",
        "pipelines/editing.py",
        "WIDEST = 3",
        "WIDEST = 1",
        "tests/pipelines/test_prompt_edits.py::test_a_prompt_edits_gate_ignores_slight_drops_and_widens_with_strength",
    ),
    Mutation(
        "editing: style layout",
        "pipelines/style.py",
        "if scale >= self.layout_scales:",
        "if True:",
        "tests/pipelines/test_style.py::test_a_style_moves_the_colours_and_keeps_the_layout",
    ),
    Mutation(
        "preprocessor settings",
        "conditions/preprocess.py",
        ", **own)",
        ")",
        node_case("PreprocessCondition:high"),
    ),
    Mutation(
        "rounds",
        "pipelines/control_net_runner.py",
        "self.settings.rounds or ",
        "",
        node_case("MultiConditionPatchAdapter:rounds"),
    ),
    Mutation(
        "condition dropout",
        "training/scaleweaver/objective.py",
        "< DROPOUT",
        "< 0",
        f"{TRAINING}::test_one_condition_in_ten_turns_black",
    ),
    Mutation(
        "text dropout, on Infinity",
        "training/scaleweaver/loss.py",
        "< DROPOUT",
        "< 0",
        f"{TRAINING}::test_one_caption_in_ten_becomes_the_unconditional_text",
    ),
    Mutation(
        "text dropout, on FLUX",
        "training/pixelponder/job.py",
        "< DROPOUT",
        "< 0",
        f"{TRAINING}::test_one_flux_caption_in_ten_is_dropped",
    ),
    Mutation(
        "self-correction",
        "training/scaleweaver/loss.py",
        "flip_bits if noisy else None",
        "None",
        f"{TRAINING}::test_self_correction_flips_up_to_three_bits_in_ten",
    ),
    Mutation(
        "gradient clipping",
        "training/loop.py",
        "recipe.clip",
        "math.inf",
        f"{TRAINING}::test_a_large_gradient_is_clipped_to_the_papers_norm",
    ),
    Mutation(
        "union: strength",
        "nodes/host/set_control.py",
        "self.gain * peak",
        "self.gain",
        f"{UNION}::test_sum_equals_the_stock_chain",
    ),
    Mutation(
        "union: masks",
        "nodes/host/set_control.py",
        "if (planned.gains == peak).all():",
        "if True:",
        f"{UNION}::test_a_mask_and_a_strength_scale_the_nets_output_in_place",
    ),
    Mutation(
        "union: encoding once",
        "nodes/host/set_control.py",
        "if not hints:",
        "if True:",
        f"{UNION}::test_each_map_is_encoded_once",
    ),
    Mutation(
        "scoring size",
        "nodes/preprocess.py",
        "tensors.generated_side.get(image, 0)",
        "0",
        "tests/nodes/test_outputs.py::test_an_enlarged_image_scores_as_it_did_at_the_generated_size",
    ),
    Mutation(
        "refused run",
        "training/loop.py",
        "    if len(state.losses) > recipe.steps > 0:",
        "    if hooks.begin(0) or len(state.losses) > recipe.steps > 0:",
        "tests/training/test_runs.py::test_a_refused_command_leaves_the_run_as_it_was",
    ),
)


def copy_tree(target: Path) -> None:
    """Copy every file that git does not ignore."""
    command = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def _pytest(tree: Path, tests: list[str]) -> None:
    os.chdir(tree)
    sys.path.insert(0, str(tree.parent))
    sys.dont_write_bytecode = True
    sys.exit(pytest.main(["-qq", "-x", "--tb=no", "--disable-warnings", *tests]))


def run_tests(tree: Path, tests: list[str]) -> int | None:
    """Run tests on a tree in a new process, and return pytest's status."""
    process = multiprocessing.get_context("fork").Process(target=_pytest, args=(tree, tests))
    process.start()
    process.join()
    return process.exitcode


def survives(tree: Path, mutation: Mutation) -> bool:
    """Tell whether no test fails under a mutation."""
    file = tree / mutation.file
    source = file.read_text(encoding="utf-8")
    file.write_text(source.replace(mutation.old, mutation.new), encoding="utf-8")
    status = run_tests(tree, [mutation.test])
    file.write_text(source, encoding="utf-8")
    return status != pytest.ExitCode.TESTS_FAILED


def is_stale(mutation: Mutation) -> bool:
    """Tell whether its file no longer holds its old text exactly once."""
    file = ROOT / mutation.file
    return not file.is_file() or file.read_text(encoding="utf-8").count(mutation.old) != 1


def main(words: list[str]) -> None:
    """Check that the tests pass unmutated, then report on each mutation."""
    chosen = [x for x in MUTATIONS if not words or any(word in x.name for word in words)]
    if not chosen:
        sys.exit(f"No mutation's name holds {' or '.join(words)}.")
    if stale := [f"{x.file} must hold {x.old!r} exactly once." for x in chosen if is_stale(x)]:
        sys.exit("\n".join(stale))
    os.environ.setdefault("COMFYUI_PATH", str(ROOT / ".venv" / "comfyui"))
    for name in LIBRARIES:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder) / "ponderweaver"
        copy_tree(tree)
        if run_tests(tree, [x.test for x in chosen]):
            sys.exit("The tests fail with no mutation.")
        survivors = [x for x in chosen if survives(tree, x)]
    for mutation in chosen:
        print("SURVIVED" if mutation in survivors else "caught  ", mutation.name)
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main(sys.argv[1:])
