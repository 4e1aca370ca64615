"""Tables as tasks: from a file or a frame to a calibrated model, and back to predictions.

- Reading: `reading` opens a `table`, through `delimited`, `json_lines`, `workbooks` and `headers`. `parsing` and
  `letter_case` say what one cell means, and `cells` holds a parsed column.
- Preprocessing: a `schema` is declared, or learned under the budget by `schema_inference`.
  `preprocessor` applies it through the `encoder`.
- Training: `source` opens the task, with a `holdout`, `input_checks` and one of the `models`.
- Using a release: `predictor` and `evaluation`.

This file imports nothing, as polars is slow to load.
"""
