import torch

from td_lightning.training.optim.muon import Muon, orthogonalised


def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values():
    matrix = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 6)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(middle, middle.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < middle.diag().min() <= middle.diag().max() < 1.25


def test_matrices_step_as_in_torchs_muon_and_the_rest_as_in_adamw():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(6, 4), torch.nn.Linear(6, 4)
    theirs.load_state_dict(ours.state_dict())
    settings = {"lr": 0.1, "weight_decay": 0.1}
    optimisers = [
        Muon([{"params": ours.parameters(), **settings}], [ours.weight]),
        torch.optim.Muon([theirs.weight], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([theirs.bias], betas=(0.9, 0.98), **settings),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours.bias, theirs.bias)
    # torch's works in bfloat16. A step moves each weight by about 0.02.
    torch.testing.assert_close(ours.weight, theirs.weight, atol=3e-3, rtol=0)
