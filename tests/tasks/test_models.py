import pytest
import torch
import workloads

from hushgrad.tasks.models import MODELS


@pytest.mark.parametrize(("name", "parameters"), [("mlp", 109_386), ("cnn", 26_010)])
def test_on_28_by_28_the_models_are_the_reference_networks(name, parameters):
    reference, (x, _) = workloads.WORKLOADS[name]()
    model = MODELS[name]((1, 28, 28), 10)
    model.load_state_dict(reference.state_dict())
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert torch.equal(model(x[:4]), reference(x[:4]))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (1, 29, 29), (3, 32, 32), (4, 5, 90), (1, 100, 70)])
def test_every_model_takes_images_of_any_size(name, shape):
    assert MODELS[name](shape, 7)(torch.randn(2, *shape)).shape == (2, 7)
