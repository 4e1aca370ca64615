"""A release's weights as files, in the layout that transformers and PEFT read where the model is theirs."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hushgrad.accounting.release_contents import ADAPTER_FILE, MODEL_FILE, weight_file_names
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.errors import DataError, ModelError, first_line
from hushgrad.gradients.sharded import has_sharded
from hushgrad.training.frozen_base import Base, SplitWeights, whole_state
from hushgrad.training.streaming import safetensors_pieces

BASE_FILE = "base.json"
SPARE_FILE = "base.safetensors"

_BASE_FORMAT = {"format": "hushgrad-base", "format_version": 1}
_METADATA = {"format": "pt"}
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class WeightFiles:
    """The files that hold a model, ready to write. `weight_files` makes them.

    Attributes:
        name: The name of the weights' file.
        tensors: What it holds.
        documents: The JSON files that say how to load it, by name.
        library: The Hugging Face library that loads it, if any.
    """

    name: str
    tensors: Mapping[str, object]
    documents: dict[str, JsonObject] = field(default_factory=dict)
    library: str | None = None

    def pieces(self) -> Iterable[bytes]:
        """Return the bytes of the weights' file, as `state_pieces` does."""
        return state_pieces(self.tensors)


class StoredWeights(dict[str, Tensor]):
    """The weights in a release, under the model's own names.

    Args:
        folder: The release.
        data: The bytes of its weights' file.

    Attributes:
        bases: What holds the rest of the model. It is empty if these weights are the whole.
    """

    def __init__(self, folder: Path, data: bytes) -> None:
        tensors = safetensors.torch.load(data)
        self._folder = folder
        self.bases: tuple[Base, ...] = ()
        file = folder / BASE_FILE
        try:
            if file.exists():
                described = json.loads(file.read_bytes())
                if {key: described[key] for key in _BASE_FORMAT} != _BASE_FORMAT:
                    raise ValueError("its format or version is unknown")
                self.bases = tuple(Base(**base) for base in described["bases"])
                if "names" in described:
                    tensors = {name: tensors[key] for name, key in described["names"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"{str(file)!r} is damaged or in a newer format: {first_line(error):.200}. "
                "Get the original release, or upgrade Hushgrad."
            ) from error
        super().__init__(tensors)

    def for_model(self, model: nn.Module) -> StateDict:
        """Return what to load into `model`, or raise ModelError if that has other layers or another base."""
        spare = self._folder.parent / "internal" / SPARE_FILE
        return whole_state(model, self, self.bases, spare, f"The release {str(self._folder)!r}")


def weight_files(model: nn.Module, weights: SplitWeights) -> WeightFiles:
    """Return the files for `weights`, which are those of `model`."""
    # A wrapper may name the part that those libraries are to load. They pass over its other tensors.
    part = getattr(model, "hugging_face_part", None) or model
    if not weights.bases and _is_instance(part, "transformers", "PreTrainedModel"):
        return WeightFiles(MODEL_FILE, weights.kept, _configuration(part), "transformers")
    if not weights.bases:
        return WeightFiles(MODEL_FILE, weights.kept)
    adapter = None
    if _is_instance(part, "peft", "PeftModel"):
        adapter = _own_adapter(part, weights.kept)
    elif _is_instance(model, "transformers", "PreTrainedModel"):
        adapter = _layers_as_adapter(model, weights.kept)
    described = {**_BASE_FORMAT, "bases": weights.described_bases()}
    if adapter is None:
        return WeightFiles(MODEL_FILE, weights.kept, {BASE_FILE: described})
    origin = {"base_model_name_or_path": weights.bases[0].name, "revision": weights.bases[0].revision}
    documents = {
        BASE_FILE: {**described, "names": adapter.names},
        "adapter_config.json": {**adapter.config, **origin, "inference_mode": True},
    }
    return WeightFiles(ADAPTER_FILE, adapter.tensors, documents, "peft")


def state_bytes(state: Mapping[str, object]) -> bytes:
    """Return a `state_dict` as the bytes of a safetensors file."""
    # Copied, so that tied weights stand under each of their names and `load_state_dict` finds them all.
    tensors = {
        name: value.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in _only_tensors(state).items()
    }
    return safetensors.torch.save(tensors, metadata=_METADATA)


def state_pieces(state: Mapping[str, object]) -> Iterable[bytes]:
    """Return a `state_dict` as a safetensors file in pieces: one, or if it has sharded weights a tensor at a time."""
    if has_sharded(list(state.values())):
        return safetensors_pieces(_only_tensors(state), _METADATA, lambda tensor: tensor)
    return [state_bytes(state)]


def _only_tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise ModelError(f"The model's state {name!r} is a {type(value).__name__}; a release holds only tensors.")
        tensors[name] = value
    return tensors


def weights_file_in(folder: Path) -> Path:
    """Return the path of the weights in the release `folder`, which has them in one file."""
    return folder / (ADAPTER_FILE if weight_paths_in(folder) == [folder / ADAPTER_FILE] else MODEL_FILE)


def weight_paths_in(folder: Path) -> list[Path]:
    """Return the files in `folder` that a guarantee's hash is taken of."""
    return [folder / name for name in weight_file_names(file.name for file in folder.glob("*.safetensors"))]


@dataclass(frozen=True)
class _Adapter:
    """Weights as PEFT stores them. `names` gives the key in `tensors` for each of the model's own names."""

    tensors: StateDict
    names: dict[str, str]
    config: JsonObject


def _own_adapter(model: nn.Module, kept: StateDict) -> _Adapter:
    """Return a PEFT model's active adapter. Other kept tensors stand beside it, where PEFT loads them by name."""
    import peft

    active = model.active_adapters[0]  # type: ignore[index]
    tensors = peft.get_peft_model_state_dict(model, adapter_name=active, save_embedding_layers=False)
    keys = {(tensor.data_ptr(), tensor.shape): key for key, tensor in tensors.items()}
    names = {}
    for name, tensor in kept.items():
        names[name] = keys.get((tensor.data_ptr(), tensor.shape), name)
        tensors.setdefault(names[name], tensor)
    config = json.loads(json.dumps(model.peft_config[active].to_dict(), default=sorted))  # type: ignore[index,union-attr]
    if config["task_type"] is None:
        config["auto_mapping"] = _auto_mapping(model.get_base_model())  # type: ignore[operator]
    return _Adapter(tensors, names, config)


def _layers_as_adapter(model: nn.Module, kept: StateDict) -> _Adapter | None:
    """Return the trained layers of a transformers model as an adapter, which is how both libraries load onto a base.

    An adapter must adapt something, so this one has a LoRA that is zero. Returns None if no layer can take it.
    """
    owners = tuple({name.rpartition(".")[0] for name in kept})
    # PEFT takes every module whose name ends as a listed one does, and takes it whole.
    matching = [name for name, _ in model.named_modules() if name.endswith(owners)]
    saved = [name for name in matching if not name.startswith(tuple(f"{other}." for other in matching))]
    inside = tuple(f"{name}." for name in saved)
    others = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(inside)}
    target = next((name for name, module in others.items() if _lora_shape(module) is not None), None)
    if "" in owners or target is None or not all(name.startswith(inside) for name in kept):
        return None
    down, up = _lora_shape(others[target]) or ((), ())
    tensors = {_PEFT_PREFIX + name: value for name, value in model.state_dict().items() if name.startswith(inside)}
    tensors[f"{_PEFT_PREFIX}{target}.lora_A.weight"] = torch.zeros(down)
    tensors[f"{_PEFT_PREFIX}{target}.lora_B.weight"] = torch.zeros(up)
    config = {
        "peft_type": "LORA",
        "r": 1,
        "target_modules": target,
        "fan_in_fan_out": _is_instance(others[target], "transformers", "Conv1D"),
        "modules_to_save": saved,
        "auto_mapping": _auto_mapping(model),
    }
    return _Adapter(tensors, {name: _PEFT_PREFIX + name for name in kept}, config)


def _lora_shape(layer: nn.Module) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the shapes of the two factors of a rank-one LoRA on `layer`, if it can take one."""
    if isinstance(layer, nn.Linear):
        return (1, layer.in_features), (layer.out_features, 1)
    if isinstance(layer, nn.Conv2d) and layer.groups == 1:
        return (1, layer.in_channels, *layer.kernel_size), (layer.out_channels, 1, 1, 1)
    if _is_instance(layer, "transformers", "Conv1D"):
        inputs, outputs = layer.get_parameter("weight").shape
        return (1, inputs), (outputs, 1)
    return None


def _configuration(model: nn.Module) -> dict[str, JsonObject]:
    """Return the files from which transformers rebuilds `model`."""
    config = json.loads(model.config.to_json_string())  # type: ignore[union-attr,operator]
    documents = {"config.json": {**config, "architectures": [type(model).__name__]}}
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        documents["generation_config.json"] = json.loads(generation.to_json_string())
    return documents


def _auto_mapping(model: nn.Module) -> JsonObject:
    return {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}


def _is_instance(model: nn.Module, library: str, name: str) -> bool:
    """Whether `model` is a `library.name`. A library that was never imported has made no model."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))
