"""`td doctor`: which backend each op uses on this machine, and how far each is from the truth."""

import argparse
import platform
import warnings
from collections.abc import Iterator, Sequence

from td_lightning.outputs.console import log


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """Print the report. The status is 1 if any backend that applies is wrong or fails to run."""
    argparse.ArgumentParser(
        prog="td doctor",
        description="For each device and op: the backend in use, why the others declined, and each "
        "one's largest relative error against the reference, in outputs and gradients.",
    ).parse_args(arguments)
    import torch

    threads = torch.get_num_threads()
    log.info(
        f"Python {platform.python_version()}, torch {torch.__version__}, {threads} CPU threads"
    )
    log.info("Kernels compile on first use, so the first report can take a minute.")
    devices = {"cpu": platform.machine()}
    devices |= {
        f"cuda:{i}": torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())
    }
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    healthy = True
    for device, description in devices.items():
        log.info(f"\n{device} ({description})")
        for line, sound in _report(device):
            log.info(line)
            healthy &= sound
    return 0 if healthy else 1


def _report(name: str) -> Iterator[tuple[str, bool]]:
    """One line per op and backend, and whether all is well with it."""
    import torch

    from td_core.ops.dispatch.backends import OPS, SELF_CHECK_TOLERANCE
    from td_core.ops.dispatch.op import Op

    device, width = torch.device(name), max(map(len, OPS)) + 1
    for label, op in sorted(OPS.items()):
        example = op.example(torch.ones) if isinstance(op, Op) else ()
        shapes = tuple(x.shape for x in example if isinstance(x, torch.Tensor))
        with warnings.catch_warnings(action="ignore"):  # The report itself gives the reason.
            chosen = op.choose("auto", device, torch.float32, shapes)
        for backend in sorted(op.backends[1:], key=chosen.__ne__):
            start = f"  {label if backend == chosen else '':<{width}}{backend:<11}"
            if reason := op.declines(backend, device, torch.float32, shapes):
                failed = op.has_failed(backend, device)
                yield f"{start}{'FAILED' if failed else 'declined'}: {reason}", not failed
                continue
            error = op.error(backend, device)
            sound = error < SELF_CHECK_TOLERANCE
            state = "WRONG" if not sound else "in use" if backend == chosen else "available"
            yield f"{start}{state}, error {error:.1e}", sound
