import numpy as np

from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder

COLUMNS = [
    {"name": "dose", "thresholds": [1, 10, 100], "usual": 5},
    {"name": "side", "categories": ["left", "right"]},
    {"name": "ward", "categories": ["a", "b"], "usual": "a"},
]
TABLE = {"ward": ["a", "b", "?"], "side": ["left", "right", "both"], "dose": ["0", "10", "1e9"]}


def encode_table(columns, table):
    encoder = Encoder.from_dict({"columns": columns})
    return encoder.features(encoder.encode({name: Cells.of(values) for name, values in table.items()}))


def test_features_are_centred_on_declared_values():
    assert encode_table(COLUMNS, TABLE).tolist() == [
        [-1, 0, 0, 0.5, -0.5, 0, 0],
        [0, 1, 0, -0.5, 0.5, -1, 1],
        [0, 1, 1, -0.5, -0.5, -1, 0],
    ]


def test_a_row_is_encoded_alike_whatever_the_other_rows():
    alone = [encode_table(COLUMNS, {name: [TABLE[name][row]] for name in TABLE}) for row in range(3)]
    assert np.array_equal(np.vstack(alone), encode_table(COLUMNS, TABLE))
