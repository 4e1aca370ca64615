"""Awkward operations run per example while the rest stays batched, with the results of a plain loop."""

from functools import partial
from types import SimpleNamespace

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from reference import (
    Model,
    assert_matches_loop,
    assert_near,
    clipped_sum,
    engine_sum,
    examples_of,
    flat,
    gradients_by_loop,
    replaying,
    uneven_loss,
)
from torch import nn, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hushgrad as hg


def two_layers(forward):
    return Model(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return -gradient * weight, (gradient * x).sum(0)


class MixesUnderVmap(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: gradient * 2)
    vmap = staticmethod(lambda info, dimensions, x: (x.flip(0) * 2, 0))


def penalised(self, x):
    x = x.clone().requires_grad_()
    output = self.b(self.a(x).tanh())
    return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square()


class Centred(torch.autograd.Function):
    """It would mix the examples of a batch, both ways."""

    forward = staticmethod(lambda context, x: x - x.mean())
    backward = staticmethod(lambda context, gradient: gradient - gradient.mean() / 2)


def second_derivative(self, x):
    x = x.clone().requires_grad_()
    output = self.b(self.a(x).tanh()).sin()
    (slope,) = torch.autograd.grad(output, x, torch.ones_like(output), create_graph=True)
    return torch.autograd.grad(slope[..., 0].sum(), x, create_graph=True)[0] + output * self.a.bias


def with_layer_switched_off(self, x):
    self.a.requires_grad_(False)
    reference = self.a(x) * self.a.bias
    self.a.requires_grad_(True)
    return self.b(reference) + self.a(x)


def routed(self, x):
    output = torch.zeros_like(x[0])
    for layer, chosen in ((self.a, x[0, :, 0] > 0), (self.b, x[0, :, 0] <= 0)):
        (tokens,) = torch.where(chosen)
        output.index_add_(0, tokens, F.relu(layer(x[0, tokens]), inplace=True) * 2)
    return output


def assigned(self, x):
    hidden = self.a(x)
    hidden[x[..., 0] > 0] = self.b(hidden[x[..., 0] > 0])
    return hidden


def written_through_a_ragged_view(self, x):
    kept = self.a(x)[x[..., 0] > -1]
    kept[:, 0].mul_(3)
    return kept.sum(0)


def nested_checkpoints(self, x):
    hidden = self.a(x)
    return checkpoint(lambda v: checkpoint(self.b, v.tanh(), use_reentrant=False) * hidden, x, use_reentrant=False)


BATCHED = {
    "boolean mask": lambda s, x: s.a(x)[x > -0.5].square().mean(),
    "layer on a masked input": lambda s, x: s.b(s.a(x)[x[..., 0] > 0].tanh()).sum(0),
    "unique": lambda s, x: s.a(x) * x.round().unique().sum(),
    "routing": routed,
    "masked assignment": assigned,
    "write through a ragged view": written_through_a_ragged_view,
    "length of a ragged tensor": lambda s, x: s.a(x) * len(x[x > 1]),
    "scratch tensor of a ragged size": lambda s, x: s.a(x) * torch.ones((x > 0).sum()).cumsum(0).sum() / 50,
    "old-style function": lambda s, x: OldStyle.apply(s.a(x)[0], s.b.bias),
    "function with a vmap rule": lambda s, x: MixesUnderVmap.apply(s.a(x)),
    "function of the whole batch": lambda s, x: s.b(Centred.apply(s.a(x))),
    "checkpoint": lambda s, x: checkpoint(s.b, s.a(x).tanh(), use_reentrant=False),
    "nested checkpoints with a captured tensor": nested_checkpoints,
    "checkpointed routing": lambda s, x: checkpoint(routed, s, x, use_reentrant=False),
    "reentrant checkpoint": lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True),
    "reentrant checkpoint that passes no gradient": lambda s, x: s.b(checkpoint(s.a, x, use_reentrant=True)),
    "gradient in the loss": penalised,
    "second derivative": second_derivative,
    "torch.func in the loss": lambda s, x: torch.func.grad(lambda v: s.a(v).sin().sum())(x),
    "layer switched off": with_layer_switched_off,
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", BATCHED)
def test_an_awkward_operation_is_exact_and_leaves_the_pass_batched(case):
    assert_matches_loop(two_layers(BATCHED[case]), uneven_loss, randn(9, 5, 4), cautious=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("stranger", [1e4, torch.nan, 0.0])
@pytest.mark.parametrize("case", BATCHED)
def test_one_more_example_moves_the_sum_by_the_clipping_norm_at_most(case, stranger):
    model = two_layers(BATCHED[case])
    batch = randn(6, 5, 4)
    neighbour = torch.cat([batch[:2], randn(1, 5, 4) * stranger, batch[2:]])
    sums = [engine_sum(model, uneven_loss, data, 0.01, microbatch_size=7) for data in (batch, neighbour)]
    assert (sums[0] - sums[1]).norm() <= 0.01 * (1 + 1e-4)


class ProductShapes(TorchDispatchMode):
    """Collects the shapes of the matrix products in bfloat16."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.mm) and result.dtype == torch.bfloat16:
            self.shapes.add(result.shape)
        return result


@pytest.mark.parametrize("counts", [[3, 3, 3, 3], [3, 3, 3, 2]])
def test_in_reduced_precision_masked_rows_run_in_their_own_shape_whatever_the_others_hold(counts):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.a(x[x[..., 0] > 0]).float()

    batch = randn(4, 5, 4)
    batch[..., 0] = torch.tensor(counts)[:, None] - torch.arange(5)
    engine = hg.ClippedGradient(two_layers(forward), lambda m, x: m(x).sum(), clip=1, microbatch_size=4)
    engine(batch)
    with ProductShapes() as products:
        engine(batch)
    assert engine.fallback is None
    assert {rows for rows, _ in products.shapes} == set(counts)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", BATCHED)
def test_an_awkward_operation_is_exact_where_shapes_are_fixed(case):
    model = two_layers(BATCHED[case])
    batch = randn(5, 5, 4)
    engine = hg.ClippedGradient(model, uneven_loss, clip=0.01, microbatch_size=4)
    engine._microbatches.fixed = True
    expected = clipped_sum(gradients_by_loop(model, uneven_loss, examples_of(batch)), 0.01)
    assert_near(flat(engine(batch).gradients), expected)
    assert engine.fallback is None


class Reaching(torch.autograd.Function):
    """A checkpoint of the user's own, which finds the layer's parameters without their being its operands."""

    @staticmethod
    def forward(context, layer, x, *parameters):
        context.saved = layer, x.detach().requires_grad_(), parameters
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        layer, x, parameters = context.saved
        with torch.enable_grad():
            return None, *torch.autograd.grad(layer(x), [x, *parameters], gradient, allow_unused=True)


def by_a_shared_tensor(self, x):
    grid = torch.linspace(0, 1, 4).requires_grad_()
    return torch.autograd.grad(self.a(x * grid).sin().sum(), grid, create_graph=True)[0]


def into_a_shared_tensor(self, x):
    totals = torch.arange(4.0)
    totals.add_(x[x[..., 0] > 0].sum(0))
    return self.a(totals)


def into_a_view_of_a_shared_tensor(self, x):
    totals = torch.arange(4.0)
    kept = x[x[..., 0] > -2]
    totals.expand_as(kept)[0].add_(kept[0])
    return self.a(totals)


def binarised(self, x):
    hidden = self.a(x)
    hidden.data = hidden.data.sign()
    return self.b(hidden)


def into_shared_statistics(self, x):
    mean = torch.arange(4.0)
    F.batch_norm(x[0], mean, mean + 1, training=True, momentum=1.0)
    return self.a(x - mean)


class KeepsItsMask(torch.autograd.Function):
    """A ReLU that keeps its mask on `holder` or on its class. That is right for one call at a time."""

    @staticmethod
    def forward(context, x, holder):
        context.holder = holder or KeepsItsMask
        context.holder.mask = x > 0
        return x.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.holder.mask, None


def compressed(function, x):
    """Call `function` while autograd rounds what it saves, on a scale that the largest element sets."""

    def rounded(tensor):
        step = tensor.abs().max() / 2 if tensor.numel() else 1
        return (tensor / step).round() * step

    with torch.autograd.graph.saved_tensors_hooks(rounded, lambda tensor: tensor):
        return function(x)


def with_its_own_unpacking(self, x):
    hidden = self.a(x)
    hooks = torch.autograd.graph.save_on_cpu()
    hooks.unpack_hook = lambda packed: packed[1] / packed[1].abs().max()
    with hooks:
        return hidden.sin()


SCRIPTED_SINE = torch.jit.CompilationUnit("def sine(x):\n    return x.sin()\n").sine


def normalise_gradients(node):
    node.register_prehook(lambda gradients: tuple(None if g is None else g / (g.norm() + 1) for g in gradients))


def with_a_hook_on_its_node(self, x):
    output = self.a(x).sin()
    if output.grad_fn is not None:
        normalise_gradients(output.grad_fn)
    return output


ONE_AT_A_TIME = {
    "hook on a node": with_a_hook_on_its_node,
    "function that reaches for parameters": lambda s, x: Reaching.apply(s.b, s.a(x), *s.b.parameters()),
    "gradient by a shared tensor": by_a_shared_tensor,
    "gradient by a parameter": lambda s, x: torch.autograd.grad(s.a(x).sin().sum(), s.a.weight, create_graph=True)[0],
    "write to a shared tensor": into_a_shared_tensor,
    "write to a view of a shared tensor": into_a_view_of_a_shared_tensor,
    "compressed activations": lambda s, x: compressed(torch.sin, s.a(x)),
    "compressed TorchScript": lambda s, x: compressed(SCRIPTED_SINE, s.a(x)),
    "own unpacking": with_its_own_unpacking,
    "compressed checkpoint": lambda s, x: compressed(partial(checkpoint, torch.sin, use_reentrant=False), s.a(x)),
    "function that writes to a module": lambda s, x: KeepsItsMask.apply(s.a(x), s.b),
    "function that writes to an object": lambda s, x: KeepsItsMask.apply(s.a(x), SimpleNamespace()),
    "function that writes to its class": lambda s, x: KeepsItsMask.apply(s.a(x), None),
    "write that no version counts": into_shared_statistics,
    "assignment to data": binarised,
}


@pytest.mark.parametrize("case", ONE_AT_A_TIME)
def test_what_would_mix_examples_or_lose_a_gradient_runs_one_at_a_time(case):
    assert_matches_loop(two_layers(ONE_AT_A_TIME[case]), uneven_loss, randn(9, 15, 4), fast=False, microbatch_size=9)


needs_node_hooks = pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs 2.14")


@needs_node_hooks
@pytest.mark.parametrize("sine", [torch.sin, SCRIPTED_SINE], ids=["eager", "TorchScript"])
def test_a_hook_on_new_nodes_in_the_model_sees_one_example_at_a_time(sine):
    def forward(self, x):
        hidden = self.a(x)
        with torch.autograd.graph.node_creation_hook(normalise_gradients):
            return sine(hidden)

    assert_matches_loop(two_layers(forward), uneven_loss, randn(9, 15, 4), fast=False, microbatch_size=9)


@needs_node_hooks
def test_a_hook_on_new_nodes_around_the_loop_ends_a_replay_and_sees_one_example_at_a_time():
    engine = hg.ClippedGradient(two_layers(lambda s, x: s.a(x).sin()), uneven_loss, clip=1)
    x = randn(9, 15, 4)
    with replaying() as replayed:
        for _ in range(3):
            engine(x)
        assert replayed[-1]
        with torch.autograd.graph.node_creation_hook(normalise_gradients):
            with pytest.warns(hg.SlowPathWarning, match="node_creation_hook"):
                together = engine(x).flat
            alone = sum(engine(example).flat for example in x.split(1))
    torch.testing.assert_close(together, alone)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs PyTorch's chunked loss")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_linear_cross_entropy_has_the_gradients_of_a_loop(reduction, is_chunked):
    """For an example whose targets are all ignored, the chunked kernel and the plain one disagree."""

    def loss(model, batch):
        options = nn.LinearCrossEntropyOptions() if is_chunked else None
        settings = {"linear_bias": model.b.bias, "reduction": reduction, "options": options}
        hidden = model.a(batch[0][0])
        return F.linear_cross_entropy(hidden, model.b.weight, batch[1][0], **settings).sum() + hidden.sin().sum()

    model = Model(None, a=nn.Linear(4, 6), b=nn.Linear(6, 3))
    x, targets = randn(9, 5, 4), torch.randint(3, (9, 5))
    assert_matches_loop(model, loss, (x, targets), cautious=is_chunked)
    targets[0] = -100
    batched, looped = (hg.ClippedGradient(model, loss, clip=1) for _ in range(2))
    looped.fallback = "asked for"
    torch.testing.assert_close(batched((x, targets)).flat, looped((x, targets)).flat)


def test_pytorch_is_left_as_it_was():
    owners = torch.autograd.Function, torch.utils.checkpoint, torch.autograd, torch._C._autograd
    before = [dict(vars(owner)) for owner in owners]
    engine_sum(two_layers(BATCHED["checkpoint"]), uneven_loss, randn(3, 4))
    assert [dict(vars(owner)) for owner in owners] == before


def test_dropout_in_a_checkpoint_is_drawn_alike_when_it_runs_again():
    model = Model(lambda s, x: checkpoint(lambda: F.dropout(s.w * x, 0.25), use_reentrant=False), w=torch.ones(8))
    engine = hg.ClippedGradient(model, lambda m, x: m(x).sum(), clip=99)
    result = engine(torch.ones(200, 8))
    assert engine.fallback is None
    assert len(result.losses.unique()) > 3
    torch.testing.assert_close(result.norms.square(), result.losses * 4 / 3)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_packed_sequences_stay_batched(layer):
    def forward(self, x):
        lengths = 1 + (x[:, :3, 0] > 0).sum(1)
        output, end = self.a(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        steps = pad_packed_sequence(output, batch_first=True, total_length=4)[0]
        return torch.cat([steps.flatten(), end[-1].flatten()])

    model = Model(forward, a=layer(2, 3, num_layers=2, bidirectional=True))
    assert_matches_loop(model, uneven_loss, randn(7, 4, 2), cautious=True)


def test_a_compiled_module_runs_as_the_plain_one():
    model = torch.compile(two_layers(lambda s, x: s.b(s.a(x).relu())), backend="eager")
    assert_matches_loop(model, uneven_loss, randn(5, 4))


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def test_a_mixture_of_experts_has_ghost_norms():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=4, **SIZES, **HEADS))
    assert_matches_loop(model, language_loss, torch.randint(40, (6, 5)), cautious=None)


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_checkpointed_lora_on_any_base_stays_batched(bits, tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).save_pretrained(tmp_path)
    quantisation = bits and transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantisation)
    assert any(isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt) for layer in model.modules()) == bool(bits)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert_matches_loop(model, language_loss, torch.randint(40, (5, 6)), cautious=True, as_units=False)
