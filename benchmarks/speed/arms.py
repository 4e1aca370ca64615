"""One whole training step, ordinary or private. A step fetches its batch, and returns how many examples it used."""

import contextlib
import copy
import io

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import per_example_loss

import hushgrad as hg

OPACUS_MODES = ("ghost", "hooks", "ew")
FASTDP_MODES = ("origin", "plain")


def _own_copy(model):
    model = copy.deepcopy(model)
    return model, _optimizer(model)


def _optimizer(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def _stepper(optimizer, data, batch_size, mean_loss):
    def step():
        rows = torch.randint(len(data[0]), (batch_size,), device=data[0].device)
        optimizer.zero_grad()
        mean_loss(*(field.index_select(0, rows) for field in data)).backward()
        optimizer.step()
        return batch_size

    return step


def ordinary(model, data, batch_size):
    model, optimizer = _own_copy(model)
    return _stepper(optimizer, data, batch_size, lambda x, y: per_example_loss(model, (x, y)).mean())


def hushgrad(model, data, batch_size, **settings):
    settings = {"noise_multiplier": 1.0, "steps": 10**7, "batch_size": batch_size, **settings}
    steps = iter(hg.PrivateTraining(*_own_copy(model), data, per_example_loss, **settings))
    return lambda: sum(map(len, next(steps)._observations.norms))


class _Criterion(nn.Module):
    """The workloads' loss in the form that Opacus's ghost clipping asks for."""

    reduction = "mean"

    def forward(self, logits, labels):
        losses = per_example_loss(lambda _: logits, (None, labels))
        return losses if self.reduction == "none" else losses.mean()


def opacus(model, data, batch_size, mode):
    """Opacus with its default, non-cryptographic noise, and without the cost of its data loader."""
    from opacus import PrivacyEngine
    from opacus.validators import ModuleValidator

    model = ModuleValidator.fix(model) if any(isinstance(m, nn.LSTM) for m in model.modules()) else copy.deepcopy(model)
    criterion = _Criterion()
    made = PrivacyEngine().make_private(
        module=model,
        optimizer=_optimizer(model),
        data_loader=DataLoader(TensorDataset(*data), batch_size),
        criterion=criterion,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    model, optimizer = made[:2]
    criterion = made[2] if mode == "ghost" else criterion
    return _stepper(optimizer, data, batch_size, lambda x, y: criterion(model(x), y))


def fastdp(model, data, batch_size, mode):
    """fastDP's mixed ghost clipping, with non-cryptographic noise. In the mode "origin" it skips ordinary gradients."""
    from fastDP import PrivacyEngine

    model, optimizer = _own_copy(model)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    first_layer = [name for name in trained if name.rpartition(".")[0] == trained[0].rpartition(".")[0]]
    tables = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    step = _stepper(optimizer, data, batch_size, lambda x, y: per_example_loss(model, (x, y)).mean())
    with contextlib.redirect_stdout(io.StringIO()):
        engine = PrivacyEngine(
            model,
            batch_size=batch_size,
            sample_size=len(data[0]),
            num_steps=10**7,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            clipping_fn="Abadi",
            origin_params=[first_layer[-1], *tables] if mode == "origin" else None,
        )
        engine.attach(optimizer)
        step()
    if len(engine.named_params) < len(trained):
        raise NotImplementedError("It leaves some of the parameters untrained.")
    return step
