"""The peak memory of `td fit` on a memory-mapped array of 10 GB.

It writes the array, a quarter of whose cells are land, and trains and tests a GRU on it in a child
process. The child scans the whole file for absent cells, fits the scaling on the whole training
split, and draws its batches from all over that. The figure is the kernel's high-water mark of the
child's resident memory. That includes mapped file pages, so private memory can only be lower.
"""

import argparse
import json
import math
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0

TARGET_GB = 2.0
GRID = (64, 64)
STEPS_PER_WRITE = 1024


def write_array(path: Path, gigabytes: float) -> None:
    """Noisy waves, written a piece at a time: a child's high-water mark starts from ours."""
    writes = math.ceil(gigabytes * 1e9 / (4 * math.prod(GRID) * STEPS_PER_WRITE))
    random = np.random.default_rng(0)
    phase = random.uniform(0, 2 * np.pi, GRID)
    phase[: GRID[0] // 2, : GRID[1] // 2] = np.nan
    waves = np.sin(np.arange(STEPS_PER_WRITE)[:, None, None] * np.pi / 8 + phase).astype("<f4")
    with path.open("wb") as file:
        shape = (writes * STEPS_PER_WRITE, *GRID)
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for _ in range(writes):
            file.write(waves + 0.1 * random.random(waves.shape, dtype=np.float32))


def config(folder: Path, batches: int) -> dict[str, object]:
    source = {"path": str(folder / "waves.npy"), "axes": ["y", "x"]}
    return {
        "test_after_fit": True,
        "trainer": {
            "default_root_dir": str(folder / "runs"),
            "accelerator": "cpu",
            "max_epochs": 1,
            "limit_train_batches": batches,
            "limit_val_batches": 1 + batches // 10,
            "limit_test_batches": 1 + batches // 10,
        },
        "model": {
            "class_path": "td_lightning.Forecaster",
            "init_args": {"backbone": {"kind": "gru", "d_model": 16, "n_layers": 6}},
        },
        "data": {
            "class_path": "data_modules.SeriesDataModule",
            "init_args": {
                "source": {"class_path": "data_modules.ArraySource", "init_args": source},
                "input_len": 16,
                "horizon": 4,
                "batch_size": 1,
            },
        },
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="0.3 GB and 2 steps, as a smoke test")
    parser.add_argument(
        "--folder", type=Path, help="a folder on disk; by default the temporary one"
    )
    options = parser.parse_args()
    gigabytes, batches = (0.3, 2) if options.quick else (10, 100)

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        if shutil.disk_usage(folder).free < 1.1e9 * gigabytes:
            parser.error(f"{folder.parent} has no room for {gigabytes} GB; give another --folder")
        write_array(folder / "waves.npy", gigabytes)
        size = (folder / "waves.npy").stat().st_size / 1e9
        (folder / "fit.yaml").write_text(json.dumps(config(folder, batches)))
        command = [sys.executable, "-m", "td_lightning", "fit", "--config", folder / "fit.yaml"]
        subprocess.run([str(word) for word in command], check=True)

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9
    print(f"array {size:.2f} GB, {batches} steps: peak resident memory {peak:.2f} GB")
    print(f"target: under {TARGET_GB} GB")
    return int(peak >= TARGET_GB)


if __name__ == "__main__":
    sys.exit(main())
