"""Telling what a run trained from its frozen base, which releases and checkpoints name instead of holding.

A frozen tensor is left out only if it can be had again. Either it equals one in the files of the pretrained model that
its module names, or the run keeps a spare copy: nothing shows whether other frozen weights were drawn at random.
"""

import functools
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from hushgrad.accounting.release_contents import NOT_A_FILE, sha256_of
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.errors import ModelError
from hushgrad.gradients.internals import version
from hushgrad.training.checkpoint import tensor_bytes

# Frozen weights of no known origin stay in the files unless they take more room than this.
_MAX_KEPT_BYTES = 2**20
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Base:
    """Frozen weights that a release or checkpoint leaves out.

    Attributes:
        name: The pretrained model's name on the Hugging Face hub, or its folder. None if the origin is unknown.
        revision: The hub's commit.
        sha256: The hash of the model's safetensors files, end to end in order of name; without a name, of the tensors.
    """

    name: str | None
    revision: str | None
    sha256: str

    def __str__(self) -> str:
        revision = "" if self.revision is None else f"revision {self.revision}, "
        origin = "frozen weights" if self.name is None else f"the pretrained model {self.name}"
        return f"{origin} ({revision}SHA-256 {self.sha256})"


@dataclass(frozen=True)
class SplitWeights:
    """A model's `state_dict`, divided for storing.

    Attributes:
        kept: What was trained, and whatever else the bases do not hold.
        bases: Where the rest comes from. It is empty if `kept` is the whole.
        spare: The rest itself, if its origin is unknown.
    """

    kept: StateDict
    bases: tuple[Base, ...]
    spare: StateDict

    def described_bases(self) -> list[JsonObject]:
        """Return the bases as plain data."""
        return [vars(base) for base in self.bases]


class FrozenBase:
    """Follows which of a model's tensors a run has left alone. Layers may be frozen and unfrozen along the way."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._frozen = dict(model.named_parameters(remove_duplicate=False))
        self._found_for: object = None
        self._left_out: dict[str, int] = {}
        self._bases: tuple[Base, ...] = ()
        self.note_trainable()

    def note_trainable(self) -> None:
        """Record that the parameters which require gradients are about to change."""
        self.keep([name for name, parameter in self._frozen.items() if parameter.requires_grad])

    def keep(self, names: Iterable[str]) -> None:
        """Never leave out the parameters `names`."""
        for name in names:
            self._frozen.pop(name, None)

    def split(self) -> SplitWeights:
        """Return the model's present state, divided. The base is examined again only after it has changed."""
        self.note_trainable()
        # A frozen layer may have been replaced by a new one of the same name.
        self.keep(name for name, tensor in tensors_by_name(self._model) if tensor.requires_grad)
        state = self._model.state_dict()
        frozen = self._frozen_state(state)
        versions = versions_of({name: tensor for name, tensor in tensors_by_name(self._model) if name in frozen})
        if versions != self._found_for or any(_checksum(state[name]) != was for name, was in self._left_out.items()):
            left_out, self._bases = self._find_bases(state, frozen)
            self._left_out = {name: _checksum(state[name]) for name in left_out}
            self._found_for = versions
        kept = {name: value for name, value in state.items() if name not in self._left_out}
        unnamed = any(base.name is None for base in self._bases)
        spare = {name: value for name, value in state.items() if name in self._left_out} if unnamed else {}
        return SplitWeights(kept, self._bases, spare)

    def _frozen_state(self, state: StateDict) -> dict[str, Tensor]:
        """Return the frozen parameters, with the buffers and quantisation tables of layers that are not trained."""
        if not self._frozen:
            return {}
        trained = {name for name, _ in self._model.named_parameters(remove_duplicate=False)} - set(self._frozen)
        frozen_layers = _ancestors(self._frozen) - _ancestors(trained)
        return {
            name: value
            for name, value in state.items()
            if isinstance(value, Tensor)
            and (name in self._frozen or _owner(name) in frozen_layers or _table_owner(name) in self._frozen)
        }

    def _find_bases(self, state: StateDict, frozen: dict[str, Tensor]) -> tuple[set[str], tuple[Base, ...]]:
        """Return the names to leave out, and the bases that hold them."""
        has_adapters = any(hasattr(module, "peft_config") for module in self._model.modules())

        def worth_leaving_out(names: Iterable[str]) -> bool:
            size = sum(tensor_bytes(frozen[name]) for name in names)
            return size > 0 and (has_adapters or 2 * size > tensor_bytes(state))

        if not worth_leaving_out(frozen):
            return set(), ()
        left_out: set[str] = set()
        bases = []
        for prefix, name in _pretrained_parts(self._model):
            matches = [(source, source.holds(self._model, frozen, prefix)) for source in _sources(name)]
            source, held = max(matches, key=lambda match: len(match[1]), default=(None, set()))
            if source is not None and held:
                left_out |= held
                bases.append(source.base())
        if bases:
            return (left_out, tuple(dict.fromkeys(bases))) if worth_leaving_out(left_out) else (set(), ())
        if has_adapters or tensor_bytes(frozen) > _MAX_KEPT_BYTES:
            return set(frozen), (Base(None, None, _tensors_sha256(frozen)),)
        return set(), ()


def whole_state(
    model: nn.Module, kept: Mapping[str, object], bases: Sequence[Base], spare: Path, source: str
) -> StateDict:
    """Return what to load into `model` so that it is the stored one, or refuse before anything is copied.

    Args:
        model: It must have the bases' weights already, unless there is a spare copy of them.
        kept: The stored tensors.
        bases: What was left out.
        spare: The file that may hold a spare copy.
        source: Names the release or checkpoint in a message.

    Raises:
        ModelError: If `model` has other layers or another base.
    """
    state = model.state_dict()
    absent = {name: value for name, value in state.items() if name not in kept}
    weights = dict(kept)
    if any(base.name is not None for base in bases):
        unexplained = _not_in_bases(model, absent, bases, source)
        if unexplained and not any(name in kept for name in state if _owner(name) == _owner(unexplained[0])):
            raise ModelError(
                f"{source} is for another model: it holds what was trained on top of {bases[0]}, and this model's "
                f"{unexplained[0]!r} is in neither. Load that base unchanged, and add the same layers."
            )
        state = {name: value for name, value in state.items() if name in kept or name in unexplained}
    elif bases and _tensors_sha256(absent) == bases[0].sha256:
        state = {name: value for name, value in state.items() if name in kept}
    elif bases:
        weights |= _read_spare(spare, bases[0], source)
    check_shapes(state, weights, source)
    return weights


def load_weights(model: nn.Module, weights: StateDict) -> None:
    """Load what `whole_state` returned. A quantised layer takes back neither its tables nor weights that it has."""
    model.load_state_dict(weights, strict=False)


def check_shapes(state: Mapping[str, object], weights: Mapping[str, object], source: str) -> None:
    """Refuse `weights` unless they have exactly the names and shapes of a model's `state`."""
    own = {name: getattr(value, "shape", None) for name, value in state.items()}
    given = {name: getattr(value, "shape", None) for name, value in weights.items()}
    for name in {**own, **given}:
        if name not in own or name not in given or own[name] != given[name]:
            there, here = (
                f"has shape {tuple(side[name] or ())}" if name in side else "is missing" for side in (given, own)
            )
            raise ModelError(f"{source} is for another model: {name!r} {there} there, and {here} in this model.")


def tensors_by_name(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the model's parameters and buffers under each of their names."""
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def versions_of(tensors: Mapping[str, Tensor]) -> list[tuple[str, int, int]]:
    """Return a value that changes when one of `tensors` is replaced or written to, other than through `.data`."""
    return [(name, id(tensor), 0 if tensor.is_inference() else version(tensor)) for name, tensor in tensors.items()]


def files_sha256(files: Sequence[Path]) -> str:
    """Return the hash of `files`, taken end to end. Unchanged files are read once in a process."""
    return _files_sha256(tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files))


@functools.cache
def _files_sha256(files: tuple[tuple[Path, int, int], ...]) -> str:
    digest = sha256_of(*(file for file, _, _ in files))
    if digest == NOT_A_FILE:
        raise ModelError(f"The weights in {str(files[0][0].parent)!r} are not all regular files. Fetch them again.")
    return digest


@dataclass(frozen=True)
class _Source:
    """A pretrained model's safetensors files on this machine."""

    name: str
    revision: str | None
    files: tuple[Path, ...]

    def base(self) -> Base:
        return Base(self.name, self.revision, files_sha256(self.files))

    def holds(self, model: nn.Module, tensors: Mapping[str, Tensor], prefix: str) -> set[str]:
        """Return the names of those `tensors` under `prefix` that the files hold.

        Loaders rename tensors, so they are matched by their values and by the layer numbers in their names. Quantised
        weights cannot be compared, and are taken to be the files' if their layer is.
        """
        quantised = {name for name, parameter in model.named_parameters() if _is_quantised(parameter)}
        wanted = defaultdict(list)
        for name in tensors:
            if name.startswith(prefix):
                wanted[_layer_numbers(name.removeprefix(prefix))].append(name)
        held = set()
        for file in self.files:
            with safetensors.safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    shape = tuple(opened.get_slice(key).get_shape())
                    for name in wanted[_layer_numbers(key)]:
                        tensor = tensors[name]
                        if name in quantised or (
                            name not in held and tensor.shape == shape and _equal(opened.get_tensor(key), tensor)
                        ):
                            held.add(name)
        layers = {_owner(name) for name in held & quantised}
        tables = {name for name in tensors if _owner(_table_owner(name)) in layers and not name.endswith(".bias")}
        return held | tables


def _pretrained_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the prefix of each outermost part that transformers or timm loaded, and what they loaded it from."""
    attributes = vars(module)
    name = attributes.get("name_or_path") or attributes.get("pretrained_cfg", {}).get("hf_hub_id")
    if name:
        yield prefix, str(name)
        return
    for child_name, child in module.named_children():
        yield from _pretrained_parts(child, f"{prefix}{child_name}.")


def _sources(name: str) -> list[_Source]:
    """Return the folder `name`, or each revision of that model in the hub's cache. Nothing is downloaded."""
    revisions: dict[str | None, Path]
    if os.path.isdir(name):
        folder = Path(name).resolve()
        # A release is no public base, and the next run may replace it.
        revisions = {} if (folder / "guarantee.json").exists() else {None: folder}
        name = str(folder)
    else:
        from huggingface_hub import constants  # Only a library that depends on it gives a module a name.

        snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
        newest_first = sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True)
        revisions = {folder.name: folder for folder in newest_first}
    sources = []
    for revision, folder in revisions.items():
        files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
        if files:
            sources.append(_Source(name, revision, tuple(files)))
    return sources


def _not_in_bases(model: nn.Module, tensors: StateDict, bases: Sequence[Base], source: str) -> list[str]:
    """Return the names of those `tensors` that are not the bases'. A base may have moved to another name."""
    parts = list(_pretrained_parts(model)) or [("", "")]
    held: set[str] = set()
    # Quantised weights cannot be compared, so they must have been loaded from the very files.
    is_comparable = not any(map(_is_quantised, model.parameters()))
    for base in bases:
        names = filter(None, dict.fromkeys([*(name for _, name in parts), base.name if is_comparable else None]))
        found = next((each for name in names for each in _sources(name) if each.base().sha256 == base.sha256), None)
        if found is None:
            raise ModelError(
                f"{source} holds only what was trained on top of {base}, and this model was not loaded from files "
                "with that hash. Load that base, at that revision."
            )
        for prefix, _ in parts:
            held |= found.holds(model, tensors, prefix)
    return [name for name in tensors if name not in held]


def _read_spare(file: Path, base: Base, source: str) -> dict[str, Tensor]:
    if file.is_file():
        with safetensors.safe_open(file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if _tensors_sha256(tensors) == base.sha256:
            return tensors
    raise ModelError(
        f"{source} is for another model: it holds only what was trained on top of {base}, and this model's other "
        f"weights are not those. Give it the same frozen weights, or put the run's copy of them at {str(file)!r}."
    )


def _tensors_sha256(tensors: Mapping[str, object]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
            digest.update(tensor.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _checksum(tensor: Tensor) -> int:
    """Return a quick sum of a tensor's bits. Unlike its version, it notices a write through `.data`, and a cast."""
    bits = _INTEGER_OF_SIZE.get(tensor.element_size(), torch.int64)
    return int(tensor.to_dense().contiguous().flatten().view(bits).sum(dtype=bits))


def _equal(stored: Tensor, tensor: Tensor) -> bool:
    """Whether loading `stored` in the type of `tensor` gives `tensor`."""
    return torch.equal(stored.to(tensor.dtype), tensor.to_dense().cpu())


def _is_quantised(parameter: nn.Parameter) -> bool:
    return type(parameter).__module__.startswith("bitsandbytes.")


def _layer_numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"(?<![^.])\d+(?![^.])", name))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _ancestors(names: Iterable[str]) -> set[str]:
    """Return the names of all modules that hold one of the tensors `names`, however deep."""
    paths = [name.split(".") for name in names]
    return {".".join(path[:length]) for path in paths for length in range(len(path))}


def _table_owner(name: str) -> str:
    """Return the weight that a quantisation table such as `layer.weight.absmax` belongs to, or else `name`."""
    return re.sub(r"(\.weight)\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state\.\w+)$", r"\1", name)
