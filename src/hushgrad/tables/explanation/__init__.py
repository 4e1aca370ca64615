"""Explaining a table model from its release alone, at no cost in privacy. Nothing here imports torch.

- `levels` says which values of a column are shown, and how common the release says that they are.
- `decomposition` splits the model's score among the columns, their pairs, and one row's cells.
- `noise` says how far another run on the same data would move an effect.
- `results` gathers those into an `Explanation`, and `report` makes its page.
"""
