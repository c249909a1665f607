"""The memory around sublayers that are not in a ``Stack``, and a ``Stack`` that passes keywords."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import td_core as td
from tests.td_core.memory.stacks import assert_agree, randomised, results

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)
BACKENDS = ["numba", "torch", "reference"]


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.memory = td.DepthMemory(window=2, **options).build(8, 6)

    def sublayers(self):
        for layer in self.layers:
            yield lambda h, p=layer: p.self_attn(*[p.norm1(h)] * 3, attn_mask=FUTURE)[0]
            yield lambda h, p=layer: p.linear2(p.activation(p.linear1(p.norm2(h))))

    def forward(self, x, call=lambda f, stream: f(stream.read())):
        stream = self.memory(x)
        for sublayer in self.sublayers():
            stream.add(call(sublayer, stream))
        return stream.output()

    def without_memory(self, x):
        for layer in self.layers:
            x = layer(x, FUTURE)
        return x


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_of_ones_own_equals_the_plain_form(backend):
    plain = randomised(Encoder(reversible=False), 0.1)
    want = results(plain, X, lambda x: plain.memory(x, list(plain.sublayers())))
    with td.use_backend(backend):
        assert_agree(results(randomised(Encoder(), 0.1), X), want)


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_init_changes_no_output_and_still_learns(backend):
    model, usual = Encoder(zero_init=True), Encoder()
    with td.use_backend(backend):
        y = model(X)
        assert torch.equal(y, plain_loop(model, X))
        torch.testing.assert_close(y, model.without_memory(X))
        assert (usual(X) - y).abs().max() > 0.01
        optimiser = torch.optim.SGD(model.memory.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            model(X).sin().sum().backward()
            optimiser.step()
    assert all(weight.grad.any() for weight in model.memory.parameters())


def plain_loop(model, x):
    for sublayer in model.sublayers():
        x = x + sublayer(x)
    return x


def test_a_sublayer_may_be_checkpointed_but_not_the_streams_own_calls():
    model = randomised(Encoder(), 0.1)

    def outside(f, stream):
        return checkpoint(f, stream.read(), use_reentrant=False)

    def inside(f, stream):
        return checkpoint(lambda: f(stream.read()), use_reentrant=False)

    assert_agree(results(model, X, lambda x: model(x, outside)), results(model, X))
    with pytest.raises(ValueError, match="outside any checkpointed function"):
        model(X, inside).sum().backward()


def test_a_stream_that_is_misused_says_how():
    stream = td.DepthMemory().build(8, 1)(X)
    with pytest.raises(ValueError, match="only 0 were added"):
        stream.output()
    with pytest.raises(ValueError, match=r"shaped like the stream.*not a tuple"):
        stream.add((X, None))
    with pytest.raises(ValueError, match=r"not \(5, 8\)"):
        stream.add(X[0])
    with torch.no_grad(), pytest.raises(ValueError, match="switched on or off"):
        stream.add(X)
    stream.add(X)
    with pytest.raises(ValueError, match="all have been added"):
        stream.add(X)
    assert stream.output().shape == X.shape


class Shifted(nn.Module):
    def forward(self, x, shift=0.0):
        return x.tanh() + shift


class Open(nn.Module):
    def forward(self, x, **keywords):
        return x * keywords.get("gain", 1.0)


@pytest.mark.parametrize("options", [{}, {"checkpoint": True}, {"memory": {"zero_init": True}}])
def test_a_stack_gives_each_branch_the_keywords_that_it_takes(options):
    model = td.Stack([Shifted(), nn.Tanh(), Open()], 8, **options)
    shift = torch.randn(8, requires_grad=True)
    want = X + nn.functional.layer_norm(X, (8,)).tanh() + shift
    want = want + nn.functional.layer_norm(want, (8,)).tanh()
    want = want + 3 * nn.functional.layer_norm(want, (8,))
    got = model(X, shift=shift, gain=3.0)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), shift) for y in (got, want)))


def test_a_keyword_that_no_branch_takes_is_refused():
    with pytest.raises(TypeError, match="No branch of this stack takes the keyword 'shfit'"):
        td.Stack([Shifted(), nn.Tanh()], 8)(X, shfit=1.0)
