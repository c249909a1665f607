"""S4, S4D and S5 against their recurrences with dense matrices, in float64."""

import pytest
import torch
import torch.nn.functional as F

import td_core as td
from td_core.mixers.s4_kernel import SSMKernel


def with_conjugates(pairs, dim=-1):
    half = torch.view_as_complex(pairs)
    return torch.cat([half, half.conj()], dim)


def diagonal(module):
    return with_conjugates(torch.stack([-module.log_A_real.exp(), module.A_imag], -1))


def s4_matrices(kernel):
    P = with_conjugates(kernel.P)[..., None]
    return torch.diag_embed(diagonal(kernel)) - P @ P.mH, with_conjugates(kernel.B)[..., None]


def dense_system(mixer):
    """Ā, B̄ and C as (systems, N, N), (systems, N, inputs) and (systems, outputs, N)."""
    if isinstance(mixer, td.mixers.S4Mixer):
        A, B = s4_matrices(mixer.kernel)
        dt, eye = mixer.kernel.log_dt.exp()[:, None, None], torch.eye(A.shape[-1])
        back = torch.linalg.inv(eye - dt / 2 * A)
        return (
            back @ (eye + dt / 2 * A),
            back @ (dt * B),
            with_conjugates(mixer.kernel.C[0])[:, None],
        )
    if isinstance(mixer, td.mixers.S4DMixer):
        A = torch.diag_embed(diagonal(mixer.kernel))
        dt, B = mixer.kernel.log_dt.exp()[:, None, None], torch.ones_like(A[..., :1])
        C = with_conjugates(mixer.kernel.C[0])[:, None]
    else:
        A, dt = torch.diag_embed(diagonal(mixer))[None], mixer.log_dt.exp().repeat(2)
        B, C = with_conjugates(mixer.B, 0)[None], with_conjugates(mixer.C)[None]
    held = torch.matrix_exp(dt * A)
    return held, torch.linalg.solve(A, (held - torch.eye(A.shape[-1])) @ B), C


def by_recurrence(mixer, x):
    A, B, C = dense_system(mixer)
    h, ys = torch.zeros(len(x), *A.shape[:2], 1, dtype=A.dtype), []
    for x_t in x.unbind(1):
        h = A @ h + B @ x_t.reshape(len(x), len(A), -1, 1).to(A.dtype)
        ys.append((C @ h).real.flatten(1))
    return F.glu(mixer.output.linear(F.gelu(torch.stack(ys, 1) + mixer.output.D * x)))


@pytest.mark.parametrize(("d_model", "d_state", "length"), [(1, 1, 1), (3, 7, 13), (2, 16, 151)])
@pytest.mark.parametrize("kind", [td.mixers.S4Mixer, td.mixers.S4DMixer, td.mixers.S5Mixer])
def test_equal_to_the_dense_recurrence(kind, d_model, d_state, length):
    mixer = kind(d_model, d_state).double()
    with torch.no_grad():
        for parameter in mixer.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    x = torch.randn(2, length, d_model, dtype=torch.float64, requires_grad=True)
    ys, leaves = (mixer(x), by_recurrence(mixer, x)), [x, *mixer.parameters()]
    torch.testing.assert_close(*ys, atol=1e-10, rtol=1e-9)
    grads = [torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True) for y in ys]
    torch.testing.assert_close(*grads, atol=1e-8, rtol=1e-7)


def test_s4_starts_as_hippo_legs():
    A, B = (t[0].to(torch.complex128) for t in s4_matrices(SSMKernel(1, 6, low_rank=True)))
    root = (2 * torch.arange(6.0, dtype=torch.float64) + 1).sqrt()[:, None]
    legs = -(root * root.T).tril(-1) - torch.diag(torch.arange(1.0, 7))
    for power in range(4):  # These do not depend on the basis.
        ours = (B.mH @ torch.linalg.matrix_power(A, power) @ B).real
        torch.testing.assert_close(
            ours, root.T @ legs.matrix_power(power) @ root, rtol=1e-5, atol=0
        )


@pytest.mark.parametrize("low_rank", [False, True])
def test_long_kernels_hold_in_float32_and_do_not_depend_on_their_length(low_rank):
    kernel = SSMKernel(16, 64, low_rank)
    with torch.no_grad():
        single, exact = kernel.taps(4096), kernel.double().taps(4096)
        assert (
            (single - exact).norm(dim=1) < (1e-6 if low_rank else 1e-3) * exact.norm(dim=1)
        ).all()
        for length in (1, 37, 64, 65, 1000):
            torch.testing.assert_close(kernel.taps(length), exact[:, :length], atol=1e-11, rtol=0)


def test_step_scale_is_another_resolution():
    coarse, fine = SSMKernel(3, 8, False), SSMKernel(3, 8, False, step_scale=0.5)
    fine.load_state_dict(coarse.state_dict())
    x = torch.randn(2, 9, 3)
    torch.testing.assert_close(fine(x.repeat_interleave(2, 1))[:, 1::2], coarse(x))


def test_the_dynamics_ask_for_their_own_optimiser_settings():
    model = td.S4(4, 1)
    settings = td.optimizer_settings(model)
    assert settings.keys() <= dict(model.named_parameters()).keys()
    slow = {name.rpartition(".")[2] for name, own in settings.items() if own.get("max_lr") == 1e-3}
    assert slow == {"log_dt", "log_A_real", "A_imag", "P", "B"}
    assert all(own["weight_decay"] == 0 for own in settings.values())
