"""The SGD of the built-in models: PyTorch's own, without the second that it spends importing the compiler."""

import inspect

import torch
from torch.optim import Optimizer


class SGD(torch.optim.SGD):
    """`torch.optim.SGD`, with the same code and state.

    PyTorch wraps these methods to hide them from `torch.compile`, and each wrapper imports the compiler when it is
    first called. That takes as long as training on a small table. Hushgrad never compiles an optimizer's step.
    """

    add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)
    state_dict = inspect.unwrap(torch.optim.SGD.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.SGD.load_state_dict)
    step = torch.no_grad()(inspect.unwrap(torch.optim.SGD.step))


def is_plain_sgd(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is SGD itself, and no subclass that may step otherwise."""
    return type(optimizer) in (SGD, torch.optim.SGD)
