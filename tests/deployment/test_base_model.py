"""Every party of a federation embeds its records with the same pretrained model."""

import pytest
from consortium import Consortium
from encoders import reviews, save_text_encoder

import hushgrad as hg


def test_a_site_whose_pretrained_model_has_other_weights_does_not_start(tmp_path):
    task = {"kind": "table", "target": "mood", "text": "review", "model": save_text_encoder(tmp_path / "encoder")}
    consortium = Consortium(tmp_path, 2, task=task, unit="author", epsilon=30, rounds=10)
    reviews(100).write_csv(tmp_path / "0.csv")
    save_text_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(hg.SettingError, match="not the one that the manifest lists"):
        consortium.start(0, data=tmp_path / "0.csv")
