"""Table releases with chosen encodings and random weights, made without training."""

import json
from pathlib import Path

import torch

import hushgrad as hg
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.models import TableNetwork
from hushgrad.tables.schema import read_schema
from hushgrad.tasks.release_files import MODEL_FORMAT
from hushgrad.training.release import write_guarantee
from hushgrad.training.weight_files import state_bytes

STORED = Path(__file__).parents[1] / "stored/v0.3.0"
TARGETS = {
    "two classes": ({"classes": ["well", "ill"], "shares": [0.9, 0.1]}, {"shift": [0, -0.4], "threshold": 0.3}),
    "three classes": ({"classes": ["1", "2", "3"], "shares": [0.2, 0.5, 0.3]}, {"shift": [0.1, -0.4, 0.2]}),
    "number": ({"range": [-9e5, 9e5], "mean": 2e5, "deviation": 1e4}, {"shift": 0.1}),
    "amount": ({"range": [0, 1e9], "mean": 50, "deviation": 100, "link": "log"}, {"shift": 0.2, "log_origin": -0.5}),
}


def random_release(folder, columns, target="two classes", model="interactions"):
    """Write a release whose every weight matters, and return it loaded."""
    about, calibration = TARGETS[target]
    schema = read_schema({"target": "y", **about, "columns": columns, "other_columns": "ignore"})
    torch.manual_seed(0)
    network = TableNetwork(model, Encoder(schema.columns), schema.target)
    for name, weights in network.named_parameters():
        torch.nn.init.normal_(weights, 2 if name == "gates" else 0, 0.5)
    description = {
        **MODEL_FORMAT,
        "architecture": {"name": model},
        "encoding": schema.to_dict(),
        "calibration": {"scale": 0.8, **calibration},
        **({"class_names": about["classes"]} if "classes" in about else {}),
    }
    folder.mkdir(exist_ok=True)
    (folder / "model.json").write_text(json.dumps(description))
    (folder / "model.safetensors").write_bytes(state_bytes(network.state_dict()))
    write_guarantee(folder, hg.Guarantee.read(STORED / "classifier"), [folder / "model.safetensors"])
    return hg.load(folder)
