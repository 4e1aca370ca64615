import pytest
import torch
import torch.nn.functional as F

import hushgrad as hg


def make_task():
    x = torch.randn(2400, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > 0).long()
    return hg.Task(
        model=lambda: torch.nn.Linear(4, 2),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1),
        data=(x[:2000], y[:2000]),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"),
        test=(x[2000:], y[2000:]),
    )


@pytest.mark.parametrize("settings", [{"epochs": 3}, {"protect": "record", "clients": 2, "rounds": 30}])
def test_one_call_trains_and_releases(settings, tmp_path):
    outcome = hg.train(make_task(), str(tmp_path), epsilon=3, progress=False, **settings)
    assert hg.Guarantee.read(tmp_path) == outcome.guarantee
    assert 2.9 < outcome.guarantee.epsilon <= 3
    assert (outcome.guarantee.federation is not None) == ("protect" in settings)
    assert outcome.test["accuracy"] > 0.8
    with pytest.raises(hg.OutputError):
        hg.train(make_task(), tmp_path, epsilon=3, **settings)


def test_a_mistake_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(hg.SettingError, match="epochs"):
        hg.train(make_task(), tmp_path / "run", epsilon=3, epocs=2)
    with pytest.raises(hg.SettingError, match="open_table"):
        hg.train("visits.csv", tmp_path / "run", epsilon=3)
    assert not (tmp_path / "run").exists()
