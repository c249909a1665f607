"""The study of docs/depth-memory.md: plain stacks against the depth memory, on a text's bytes.

A run that has finished is not repeated, so the same command continues after an interruption.
"""

import argparse
from pathlib import Path

import torch

from scripts.depth_study import report
from scripts.depth_study.study import MOST_RATES, Study
from scripts.depth_study.training import CONFIG, open_text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.depth_study", description=__doc__)
    backbone, add = CONFIG["model"]["init_args"]["backbone"], parser.add_argument
    add("text", nargs="?", help="the text to train on; without it, finished runs are reported")
    add("--width", type=int, default=backbone["d_model"])
    add("--depths", type=int, nargs="+", default=[16, 8, 32], help="the first has more seeds")
    add("--search-steps", type=int, default=120, help="of each run in the search, whose seed is 0")
    add("--steps", type=int, default=120, help="of each run with another seed")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--root", type=Path, default=Path("runs/depth_study"), help="for results; one per text")
    options = parser.parse_args()

    torch.set_num_threads(1)  # Waiting threads would add to the CPU time.
    data = open_text(options.text) if options.text else None
    sizes = (options.width, options.search_steps, options.steps)
    study = Study(options.root / "results.jsonl", data, *sizes)
    for layers in options.depths:  # A study that is cut short then has a row for each depth.
        study.search(layers, 1)
    repeats = [study.repeated(options.depths[0], seed) for seed in options.seeds]
    for most in range(1, MOST_RATES + 1):
        searches = {layers: study.search(layers, most) for layers in options.depths}
    report.print_search(study, {n: best for n, best in sorted(searches.items()) if best})
    if seeds := [runs for runs in repeats if runs]:
        report.print_seeds(study, seeds)
        report.picture(study, seeds).savefig(path := options.root / "depth-study.png", dpi=110)
        print(f"\nPicture: {path}")


if __name__ == "__main__":
    main()
