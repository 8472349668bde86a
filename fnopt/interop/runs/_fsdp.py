"""Reads the folder that Accelerate writes under FSDP, for Trainer or for a loop of one's own."""

from fnopt.interop.formats import open_tree
from fnopt.interop.runs import _loop
from fnopt.interop.runs._record import Missing, SavedRun, Source, parse_optimizer


def read(source: Source) -> list[SavedRun]:
    """Parses the two DCP folders of a sharded state, or the two files of a full one."""
    folder = source.path
    if not any(folder.glob("pytorch_model_fsdp*")):
        return []
    if any(folder.glob("pytorch_model_fsdp*rank*")):
        raise ValueError("FSDP saved it as a file for each rank. Save a sharded or a full state.")
    if (folder / "pytorch_model_fsdp_0").is_dir():
        weights = open_tree(folder / "pytorch_model_fsdp_0")["model"]
        saved = open_tree(folder / "optimizer_0")["optimizer"]
    else:
        weights = open_tree(folder / "pytorch_model_fsdp.bin")
        saved = open_tree(folder / "optimizer.bin")
    optimizer, schedulers = parse_optimizer(saved), map(open_tree, folder.glob("scheduler.bin"))
    run = _loop.run_of("FSDP", source, weights, optimizer, list(schedulers))
    # DCP spreads the counts over the ranks' files, so one from another step shows in them.
    if len(steps := optimizer.steps()) > 1:
        text = (
            f"The parameters are at the steps {sorted(steps)[-5:]}, so a rank's file may be from "
            "another step. If some parameters only went without gradients, pass strict=False."
        )
        run = run._replace(missing=[*run.missing, Missing(text, ("strict",))])
    return [run]
