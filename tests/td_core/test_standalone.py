import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys, warnings
absent = "lightning torchmetrics pandas numba llvmlite triton numpy yaml duckdb datasets wandb"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
import td_core as td
assert "safetensors" not in sys.modules and "torch._dynamo" not in sys.modules

warnings.simplefilter("error", UserWarning)
lattice = td.Lattice((3, 4), valid=torch.arange(12).view(3, 4) % 5 > 0, time=True)
model = td.MambaND(8, 5, lattice, d_state=4, memory=td.DepthMemory())
x = torch.randn(2, 4, 3, 4, 8)
before = model(x).square().mean()
before.backward()
torch.optim.SGD(model.parameters(), lr=1e-5).step()
assert model(x).square().mean() < before
td.save(model, sys.argv[1])
assert torch.equal(td.load(sys.argv[1])(x), model(x))
"""


def test_the_core_needs_torch_and_safetensors_alone(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "m.safetensors"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
