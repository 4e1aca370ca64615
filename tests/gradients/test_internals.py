"""Each assumption about PyTorch's private interfaces, so that a new version fails here and not in a user's run."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

import hushgrad
from hushgrad.gradients import internals
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import fresh_torch_state

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def private_torch_names(source):
    """The private names of PyTorch that some source code imports, or reads from anything but `self`."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    owners = [torch.Tensor, torch.UntypedStorage, nn.Module(), optimizer, torch.jit.script(nn.Identity())]
    members = {name for owner in owners for name in dir(owner)}
    names = re.findall(r"\.(?<!self\.)(?<!super\(\)\.)(_\w+)", source)
    names = [name for name in names if name in members]
    paths = re.findall(r"\b(?:torch|nn|F)\.[\w.]+|^from torch\S* import (?:\([^)]*|.*)", source, re.MULTILINE)
    names += re.findall(r"\b_\w+", " ".join(paths))
    return [name for name in names if not name.endswith("__")]


def test_no_other_module_uses_a_private_part_of_pytorch():
    own = Path(internals.__file__)
    assert {"_functorch", "_BatchNorm", "_forward_hooks", "_is_view", "_c"} <= set(private_torch_names(own.read_text()))
    others = [path for path in Path(hushgrad.__file__).parent.rglob("*.py") if path != own]
    assert private_torch_names("\n".join(path.read_text() for path in others)) == []


def test_a_batched_tensor_behaves_as_one_row_does_under_vmap():
    rows = torch.randn(4, 2, 3)
    with internals.vmap_level(4) as level:
        row = internals.batched(rows, level)
        assert internals.current_level() == level
        assert internals.is_batched(row)
        assert row.shape == (2, 3)
        found = internals.unbatched(row.T.cumsum(0))
    assert internals.current_level() is None
    assert not internals.is_batched(found)
    assert torch.equal(found, torch.vmap(lambda row: row.T.cumsum(0))(rows))


def test_rows_come_back_along_the_first_dimension_wherever_vmap_keeps_them():
    rows = torch.randn(2, 3)
    found = []
    torch.vmap(lambda column: found.append(internals.unbatched(column)) or column, in_dims=1)(rows)
    assert torch.equal(found[0], rows.T)


def test_every_draw_under_vmap_differs_by_row_but_not_while_vmap_is_left():
    with internals.vmap_level(4):
        assert len(internals.unbatched(torch.rand(())).unique()) == 4
        layer = internals.leave_vmap()
        outside = torch.rand(())
        internals.return_to_vmap(layer)
        assert not internals.is_batched(outside)
        assert internals.is_batched(torch.rand(()))


def test_a_mode_sees_a_custom_function_under_vmap():
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

    with internals.vmap_level(2) as level, Calls() as calls:
        Double.apply(internals.batched(torch.ones(2), level))
    assert internals.custom_function_call in calls.seen


def test_a_write_to_a_view_raises_the_version():
    tensor = torch.zeros(3)
    before = internals.version(tensor)
    assert internals.is_view(tensor[1:])
    assert not internals.is_view(tensor + 1)
    assert internals.version(tensor) == before
    tensor[1:].add_(1)
    assert internals.version(tensor) > before


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor.data.add_(1),
        lambda tensor: F.batch_norm(torch.rand(4, 3), tensor, torch.ones(3), training=True),
    ],
)
def test_any_write_ends_copy_on_write_and_spares_the_copy(write):
    tensor = torch.zeros(3)
    copy = internals.copy_on_write(tensor)
    tensor.sum()
    assert internals.is_unwritten(tensor)
    write(tensor)
    assert not internals.is_unwritten(tensor)
    assert tensor.all()
    assert not copy.any()


def test_a_view_counts_as_another_user_of_a_storage():
    tensor = torch.zeros(3)
    assert internals.has_one_tensor(tensor.untyped_storage())
    view = tensor[1:]
    assert not internals.has_one_tensor(view.untyped_storage())


def test_gradients_of_a_sum_reach_edges_and_leave_grad_alone():
    weight = torch.randn(3, requires_grad=True)
    unused = torch.randn(3, requires_grad=True)
    hidden = 2 * weight
    found = internals.gradients_of_sum(hidden.square(), (get_gradient_edge(hidden), weight, unused))
    assert torch.allclose(found[0], 2 * hidden)
    assert torch.allclose(found[1], 8 * weight)
    assert found[2] is None
    assert weight.grad is None


def test_autocast_is_noticed():
    assert not internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()


@pytest.mark.parametrize(
    ("has_hook", "register"),
    [
        (lambda layer: internals.gradient_hooks(layer.weight), lambda layer: layer.weight.register_hook),
        (
            lambda layer: internals.post_accumulate_hooks(layer.weight),
            lambda layer: layer.weight.register_post_accumulate_grad_hook,
        ),
        (internals.has_forward_hooks, lambda layer: layer.register_forward_hook),
        (internals.has_forward_hooks, lambda layer: layer.register_forward_pre_hook),
        (lambda layer: print in internals.forward_pre_hooks(layer), lambda layer: layer.register_forward_pre_hook),
    ],
)
def test_a_hook_on_a_parameter_or_a_module_is_noticed_while_it_is_there(has_hook, register):
    layer = nn.Linear(2, 2)
    with register(layer)(print):
        assert has_hook(layer)
    assert not has_hook(layer)


def test_a_hook_on_an_optimizer_is_noticed_while_it_is_there():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    own = [optimizer.register_step_pre_hook, optimizer.register_step_post_hook]
    for register in [*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook]:
        with register(print):
            assert internals.has_step_hooks(optimizer)
        assert not internals.has_step_hooks(optimizer)


def test_the_bases_cover_every_layer_of_their_kind():
    for word, base in (("BatchNorm", internals.BatchNorm), ("InstanceNorm", internals.InstanceNorm)):
        assert {name for name in nn.modules.__all__ if issubclass(getattr(nn, name), base)} == {
            name for name in nn.modules.__all__ if word in name
        }
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    assert isinstance(layer.parametrizations.weight[0], internals.SpectralNormParametrization)


def test_own_parameters_leave_out_those_of_submodules():
    layer = nn.Linear(2, 2)
    layer.inner = nn.Linear(2, 2)
    assert list(internals.own_parameters(layer)) == ["weight", "bias"]


def test_a_script_modules_attributes_can_be_read_and_replaced():
    layer = torch.jit.script(nn.Linear(2, 2))
    attributes = {slot.name: (slot, value) for slot, value in internals.script_attributes(layer)}
    slot, value = attributes["bias"]
    assert value is layer.bias is slot.__get__(layer)
    slot.__set__(layer, torch.ones(2))
    assert layer(torch.zeros(2)).tolist() == [1, 1]
    assert internals.script_attributes(nn.Linear(2, 2)) == []


def test_a_mode_sees_the_products_inside_attention_without_dispatch():
    layer = nn.MultiheadAttention(4, 2)
    x = torch.randn(3, 1, 4)
    weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0, *layer.out_proj.parameters()
    with Calls() as calls:
        found, _ = internals.without_dispatch(F.multi_head_attention_forward)(x, x, x, 4, 2, *weights)
    assert F.linear in calls.seen
    assert torch.allclose(found, layer(x, x, x)[0])


def test_a_secret_state_fills_the_whole_mersenne_twister():
    generator = torch.Generator().set_state(fresh_torch_state(Keystream(0), torch.device("cpu")))
    reference = np.random.MT19937()
    reference.state = {"bit_generator": "MT19937", "state": {"key": Keystream(0).read(624, np.uint32), "pos": 624}}
    assert (
        torch.randint(1 << 16, (700,), generator=generator).tolist() == (reference.random_raw(700) % (1 << 16)).tolist()
    )
