"""The memory in a model that is not ours. It needs the extra `llama-test`."""

import copy
from functools import partial

import pytest
import torch

import td_core as td
from tests.td_core.memory.stacks import assert_agree, randomised

transformers = pytest.importorskip("transformers")


def through_layer(layer, stream, **keywords):
    stream.add(layer.self_attn(layer.input_layernorm(stream.read()), **keywords)[0])
    stream.add(layer.mlp(layer.post_attention_layernorm(stream.read())))
    return stream


def add_memory(llama, options):
    llama.memory = options.build(llama.config.hidden_size, 2 * len(llama.layers))
    llama.layers[0].register_forward_pre_hook(lambda _, inputs: llama.memory(*inputs))
    llama.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].output())
    for layer in llama.layers:
        layer.forward = partial(through_layer, layer)


@pytest.fixture
def llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def with_memory(llama, **options):
    model = copy.deepcopy(llama)
    torch.manual_seed(0)
    add_memory(model.model, td.DepthMemory(**options))
    return model


IDS = torch.tensor([[0, 0, 7, 3, 9], [4, 8, 15, 16, 23]])
MASK = (IDS > 0).long()


def test_a_memory_that_starts_at_zero_leaves_the_logits_as_they_were(llama):
    got, want = (model(IDS, MASK).logits for model in (with_memory(llama, zero_init=True), llama))
    assert torch.equal(got, want)


def test_cached_generation_equals_a_full_pass(llama):
    model = with_memory(llama)
    randomised(model.model.memory)
    lengths = []
    model.model.memory.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    made = model.generate(IDS, attention_mask=MASK, max_new_tokens=6, **options)
    assert lengths == [5, 1, 1, 1, 1, 1]

    mask = torch.cat([MASK, torch.ones(2, 5, dtype=torch.long)], 1)
    inputs = (made.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0))
    whole, without = (each(*inputs).logits[:, 4:] for each in (model, llama))
    torch.testing.assert_close(torch.stack(made.logits, 1), whole, rtol=1e-4, atol=1e-4)
    assert (whole - without).abs().max() > 0.1


def test_its_gradients_are_those_of_plain_autograd(llama):
    def gradients(model):
        loss = model(IDS[1:], labels=IDS[1:]).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_agree(gradients(with_memory(llama)), gradients(with_memory(llama, reversible=False)))
