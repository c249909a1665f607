import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import td_core as td

VERSIONS = {1: td.mixers.MambaMixer, 2: td.mixers.Mamba2Mixer, 3: td.mixers.Mamba3Mixer}


@pytest.mark.parametrize("backend", ["reference", "torch", "numba"])
@pytest.mark.parametrize("version", VERSIONS)
def test_equal_to_the_authors_references(version, backend):
    with safe_open(Path(__file__).parents[1] / f"vectors/mamba{version}.safetensors", "pt") as file:
        stored, mixer = (
            file.get_tensors(),
            VERSIONS[version](**json.loads(file.metadata()["kwargs"])),
        )
    mixer.load_state_dict({k[6:]: v for k, v in stored.items() if k.startswith("param.")})
    x = stored["x"].requires_grad_()
    with td.use_backend(backend):
        y = mixer(x)
    y.backward(stored["grad_y"])
    ours = {"y": y, "grad_x": x.grad} | {f"grad.{n}": p.grad for n, p in mixer.named_parameters()}
    for name, value in ours.items():
        assert (value - stored[name]).abs().max() < 1e-5 * stored[name].abs().max(), name


@pytest.mark.parametrize("version", VERSIONS)
def test_first_step_sizes(version):
    mixer = VERSIONS[version](512, **({} if version == 1 else {"headdim": 4}))
    dt = torch.nn.functional.softplus(mixer.dt_proj.bias if version == 1 else mixer.dt_bias)
    assert 0.99e-3 < dt.min() < 1.3e-3 and 0.08 < dt.max() < 0.101 and 0.007 < dt.median() < 0.014


def test_head_size_is_fitted_only_when_not_given():
    assert td.mixers.Mamba2Mixer(48).headdim == 48
    assert td.mixers.Mamba3Mixer(67).headdim == 2
    with pytest.raises(ValueError, match="headdim=64 must divide"):
        td.mixers.Mamba2Mixer(48, headdim=64)


@pytest.mark.parametrize("version", VERSIONS)
def test_running_lines_in_batches_changes_nothing(version, monkeypatch):
    mixer, x = VERSIONS[version](4, 3).double(), torch.randn(7, 5, 4, dtype=torch.float64)
    whole = mixer(x)
    monkeypatch.setattr("td_core.mixers.mamba_parts.CPU_BATCH", 40)
    ys = whole, mixer(x)
    torch.testing.assert_close(*ys)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [*mixer.parameters()]) for y in ys))
