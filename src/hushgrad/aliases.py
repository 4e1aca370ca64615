"""Names for the values whose type depends on a file's content or on the user's code, and for file paths."""

import os
from typing import Any, TypeAlias

JsonValue: TypeAlias = Any
"""What `json.loads` returns: None, a boolean, a number, a string, or a list or dict of those."""

JsonObject: TypeAlias = dict[str, JsonValue]
"""A JSON object: one that was read from a file or a message, or plain data that is ready to be written as one."""

StateDict: TypeAlias = dict[str, Any]
"""What a checkpoint holds of an object: tensors and plain data, by name. A model's weights are one."""

KeywordArguments: TypeAlias = dict[str, Any]
"""Settings by name, gathered to be passed to a function as its keyword arguments."""

Batch: TypeAlias = Any
"""One of the user's examples, or several stacked: a tensor, or a tuple, dict or dataclass of tensors."""

UserData: TypeAlias = Any
"""A data set as the user gives it: a tensor, a tuple or dict of tensors, or a dataset that can be indexed."""

UserModel: TypeAlias = Any
"""The model that a user's function is called with. That function may declare its own subclass of `nn.Module`."""

FilePath: TypeAlias = str | os.PathLike[str]
"""The path of a file or a folder."""
