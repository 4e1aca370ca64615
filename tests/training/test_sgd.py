"""The built-in models' SGD is PyTorch's, but for what it imports."""

import copy

import torch

from hushgrad.training.sgd import SGD


def test_it_takes_pytorchs_steps_and_goes_on_from_pytorchs_state():
    torch.manual_seed(0)
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
    reference = torch.nn.Parameter(torch.randn(5))
    theirs = torch.optim.SGD([reference], **settings)
    reference.grad = torch.randn(5)
    theirs.step()
    weight = torch.nn.Parameter(reference.detach().clone())
    ours = SGD([weight])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))

    for gradient in torch.randn(3, 5):
        for parameter, optimizer in ((reference, theirs), (weight, ours)):
            parameter.grad = gradient.clone()
            optimizer.step()

    assert torch.equal(weight, reference)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    assert type(ours).__name__ == type(theirs).__name__  # Checkpoints store it.
