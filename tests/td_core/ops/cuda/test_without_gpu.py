"""With no GPU, the Triton kernels' tests and benchmark run in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.td_core.ops.cuda.cases import INTERPRETED, SINGLE

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="these start the interpreter")

HERE = Path(__file__).parent
ROOT = HERE.parents[3]


def run_interpreted(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


def test_the_gpu_tests_pass_in_the_interpreter(request):
    """Triton reads the switch as it is imported, so they get a process of their own."""
    full = ["--full"] if request.config.getoption("--full") else []
    files = [HERE / f"test_{name}.py" for name in ("kernels", "depth_kernels", "offsets", "models")]
    assert " passed" in run_interpreted("-m", "pytest", "-qp", "no:cacheprovider", *full, *files)


@pytest.mark.full
def test_the_benchmark_runs_in_the_interpreter():
    report = run_interpreted("-m", "scripts.benchmarks.gpu", "--quick")
    assert all(f"| {maker.__name__} |" in report for maker in SINGLE)
    assert "| Mamba-3 |" in report and "depth memory" in report
    assert report.count("Targets: 0 met, 0 MISSED") == 2  # The interpreter's times mean nothing.


def test_the_benchmark_holds_each_speed_against_its_target(monkeypatch, capsys):
    from scripts.benchmarks.gpu import ops, timing
    from scripts.benchmarks.gpu.__main__ import report

    def absent(inputs):
        raise ImportError("No module named 'fla'")

    def verdicts(rival, speed, prepare=id):
        monkeypatch.setattr(timing, "milliseconds", lambda *_: [1.0, speed])
        sound = report(ops.against("ssd", rival, prepare, [(1, 64, 8), (1, 2048, 8)], 1))
        rows = [row.split("|") for row in capsys.readouterr().out.splitlines()[2:4]]
        return [f"{row[7].strip()} {row[8].strip()}".strip() for row in rows] if sound else None

    monkeypatch.setattr(ops, "op_inputs", lambda *_: {"ssd": []})
    monkeypatch.setattr(ops, "our_op", lambda *_: None)
    assert verdicts("torch", 3.0) == ["3 met", "no target"]
    assert verdicts("torch", 2.9) == ["3 MISSED", "no target"]
    assert verdicts("mamba-ssm", 1.4) == ["1.5 MISSED", "1 met"]
    assert verdicts("fla", 9, absent) == ["1.5 not measured", "1 not measured"]
    monkeypatch.setattr(ops, "our_op", lambda *_: 1 / 0)
    assert verdicts("torch", 9) is None


def test_a_backbone_gets_no_verdict_beside_a_peer_that_lacks_its_kernels(monkeypatch):
    from scripts.benchmarks.gpu import backbones, mamba_blocks

    def row(name, length, built):
        monkeypatch.setattr(mamba_blocks, "_is_installed", lambda _: built)
        ours = backbones.Contender(name, (1, length, 8), 1)
        result = backbones.compare(ours, ours._replace(variant="mamba-ssm"), 1)
        return result.verdict, result.lacking, result.details[2]

    for name in ("prepare", "bare_products"):
        monkeypatch.setattr(backbones.Contender, name, lambda _: print)
    for name in ("_peak_mib", "_launches"):
        monkeypatch.setattr(backbones, name, str)
    monkeypatch.setattr(backbones, "milliseconds", lambda *_: [2.0, 3.0, 1.0])
    assert row("Mamba-2", 64, True) == ("MISSED", "", "2.0 / 3.0")
    assert row("Mamba-2", 65, True)[:2] == row("Mamba-3", 65, False)[:2] == ("met", "")
    assert row("Mamba-2", 65, False)[:2] == ("not measured", "causal_conv1d")
