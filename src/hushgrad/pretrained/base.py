"""A pretrained base model: finding it by name or folder, identifying it, loading it, and choosing what is trained.

Nothing here runs code that came with a model, and nothing unpickles: only JSON, vocabularies and safetensors are read.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch import nn

from hushgrad import checks
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import HushgradError, ModelError, first_line
from hushgrad.feasibility import weight_scale_of
from hushgrad.training.frozen_base import Base, files_sha256

ADAPTATIONS = ("head", "lora", "full")
LORA_RANK = 8
LORA_ALPHA = 16

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_DOWNLOADED = ["*.json", "*.txt", "*.jinja", "*.model", _WEIGHTS, "model-*.safetensors"]
# Settings of `config.json`, or of a part's configuration within it, by which transformers would read other weights,
# fetch compiled kernels, or take its settings from another file.
_REFUSED_SETTINGS = ("transformers_weights", "quantization_config", "configuration_files")
# A configuration may name a kernel on the hub as an implementation, which is code.
_NO_FOREIGN_CODE = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
_NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class BaseModel:
    """A pretrained model's files on this machine, and what identifies them. `find` and `from_description` make one.

    Attributes:
        name: Its name on the Hugging Face hub, or its folder's absolute path.
        revision: The hub's commit, or None for a folder.
        sha256: The hash of its safetensors files, taken end to end in order of name.
        folder: Where its files are.
    """

    name: str
    revision: str | None
    sha256: str
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "BaseModel":
        """Return the model in the folder `name`, or else the hub's model of that name, downloading it if need be.

        A hub's name may end in "@" and a revision.

        Raises:
            ModelError: If there is no such model, or it cannot be loaded without running its code or unpickling.
        """
        if os.path.isdir(name):
            folder = Path(name).resolve()
            name = str(folder)
            revision = None
        else:
            name, _, pinned = name.partition("@")
            folder = _download(name, pinned or revision)
            revision = folder.name
        _refuse_release(name, folder)
        _check_folder(name, folder)
        return cls(name, revision, files_sha256(_weight_files(name, folder)), folder)

    @classmethod
    def from_description(cls, described: Mapping[str, JsonValue]) -> "BaseModel":
        """Return the model that `describe` described, as a release stores it.

        Raises:
            ModelError: If it cannot be found, or its weights have changed since.
        """
        revision = described["revision"]
        base = cls.find(str(described["name"]), None if revision is None else str(revision))
        if base.sha256 != described["sha256"]:
            raise ModelError(
                f"The weights of {base.name!r} are not those that were trained on: their hashes differ. "
                "Restore the original base model."
            )
        return base

    @classmethod
    def from_full_release(cls, described: Mapping[str, JsonValue], folder: Path) -> "BaseModel":
        """Return the model that `describe` described, to be loaded from a release that holds every weight."""
        _check_folder(str(folder), folder)
        _weight_files(str(folder), folder)
        revision = described["revision"]
        return cls(
            str(described["name"]), None if revision is None else str(revision), str(described["sha256"]), folder
        )

    def describe(self) -> JsonObject:
        """Return the name, revision and hash as plain data, for `model.json`."""
        return {"name": self.name, "revision": self.revision, "sha256": self.sha256}

    @property
    def initial_weights(self) -> str:
        """What a guarantee says of where the weights came from, as `Provenance.initial_weights`."""
        return f"{Base(self.name, self.revision, self.sha256)}, which is assumed not to depend on the protected records"

    def config(self) -> "transformers.PretrainedConfig":
        """Return the model's configuration."""
        with self._loading("configuration"):
            return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def weight_scale(self) -> float:
        """Return the root mean square of a typical layer's weights."""
        with self._loading("weights"):
            files = _weight_files(self.name, self.folder)
            scale = weight_scale_of(tensor for file in files for tensor in safetensors.torch.load_file(file).values())
        if scale is None:
            raise ModelError(f"The weights of {self.name!r} are all zero or not finite. Choose another with --model.")
        return scale

    def load(self, auto_class: type, *, mapped: bool = False) -> nn.Module:
        """Return a new copy of the model in eval mode, so without dropout and with BatchNorm's statistics fixed.

        Args:
            auto_class: Which head it gets, such as `transformers.AutoModel` or `AutoModelForCausalLM`.
            mapped: Leave the weights in their files and their stored type, where they take no memory of this
                process's own. `float()` then gives the usual model.

        Raises:
            ModelError: If the files lack a layer, which transformers would draw at random.
        """
        with self._loading("weights"):
            model, report = auto_class.from_pretrained(  # type: ignore[attr-defined]
                self.folder,
                dtype=self._stored_type() if mapped else torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **_NO_FOREIGN_CODE,
            )
        # No embedding passes through a pooler, so many encoders are saved without one.
        missing = sorted(key for key in report["missing_keys"] if key.endswith(".weight") and "pooler" not in key)
        if missing:
            raise ModelError(
                f"The files of {self.name!r} lack weights that a {type(model).__name__} needs, such as {missing[0]!r}. "
                "Choose another with --model."
            )
        if model.dtype != torch.float32:
            self._compute_buffers_in_float32(model, auto_class)
        # PEFT writes this into an adapter's configuration, where the cache's path would be of no use to others.
        model.name_or_path = self.name
        model.config.name_or_path = self.name
        return model.eval()

    def _stored_type(self) -> torch.dtype:
        """Return the one floating type of all the files' weights, or else float32. The configuration may be wrong."""
        names = set()
        for file in _weight_files(self.name, self.folder):
            with safetensors.safe_open(file, "pt") as opened:
                names |= {opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118
        types = {_NARROW_TYPES.get(name, torch.float32) for name in names if "F" in name}
        return types.pop() if len(types) == 1 else torch.float32

    def _compute_buffers_in_float32(self, model: "transformers.PreTrainedModel", auto_class: Any) -> None:
        """A table that the files do not hold, such as of positions, was computed in the weights' narrower type."""
        import accelerate  # It is slow to import.

        with self._loading("configuration"), accelerate.init_empty_weights(include_buffers=False):
            wide = auto_class.from_config(self.config(), dtype=torch.float32, **_NO_FOREIGN_CODE)
        stored = model.state_dict()
        for name, buffer in wide.named_buffers():
            if name not in stored:
                model.get_buffer(name).data = buffer
        model.config.dtype = torch.float32

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """Return the model's tokenizer."""
        with self._loading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        # Without a vocabulary's file, transformers makes a tokenizer of special tokens only.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ModelError(f"{self.name!r} has no tokenizer. Save one beside it, or choose a model that reads text.")
        return tokenizer

    def image_processor(self) -> "transformers.BaseImageProcessor":
        """Return what resizes and normalises the model's images."""
        with self._loading("image processor"):
            return transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def adapt(self, model: nn.Module, adaptation: str, *, task_type: str | None = None) -> nn.Module:
        """Return `model`, which `load` made and which is changed in place, with only the chosen weights trainable.

        Args:
            model: The loaded model.
            adaptation: "head" trains none of it, "lora" low-rank adapters, and "full" every weight.
            task_type: PEFT's name for the job, such as "CAUSAL_LM", by which its auto classes load the adapter.

        Returns:
            A `peft.PeftModel` for "lora", and otherwise `model`. It is in eval mode.
        """
        checks.choice("adapt", adaptation, ADAPTATIONS)
        if adaptation == "lora":
            import peft  # It takes a second to import, which a frozen encoder need not wait for.

            config = peft.LoraConfig(
                r=LORA_RANK,
                lora_alpha=LORA_ALPHA,
                target_modules=lora_targets(model),
                fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
                task_type=task_type,
            )
            return peft.get_peft_model(model, config, revision=self.revision).eval()
        return model.requires_grad_(adaptation == "full")

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        """Load without progress bars or reports, and turn whatever a damaged file raises into a `ModelError`."""
        logging = transformers.utils.logging
        verbosity = logging.get_verbosity()
        had_bars = logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except HushgradError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                reason = "it comes with its own code, which Hushgrad never runs"
            else:
                reason = first_line(error).rstrip(".")
            raise ModelError(
                f"Cannot load the {part} of {self.name!r}: {reason:.300}. Choose another with --model."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


def _download(name: str, revision: str | None) -> Path:
    """Return the folder in the hub's cache that holds the model. Its name is the commit."""
    # Such a name is the folder of a model that has moved, and must not be sent to the hub.
    if os.path.isabs(name) or name.startswith("."):
        raise ModelError(f"There is no folder {name!r}. Put the base model there, or give its name on the hub.")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=_DOWNLOADED, ignore_patterns=["*/*"]
            )
        )
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name!r} is not a folder, and cannot be had from the Hugging Face hub: "
            f"{first_line(error).rstrip('.'):.200}. Check the name and the connection, or give a model's folder."
        ) from error


def _refuse_release(name: str, folder: Path) -> None:
    if (folder / "guarantee.json").exists() or (folder / "release" / "guarantee.json").exists():
        raise ModelError(
            f"{name!r} was trained on protected records, so it is no public base model. To train it further, give it "
            "as --init-from, which carries over what it spent."
        )


def _check_folder(name: str, folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise ModelError(f"{name!r} is an adapter. Merge it into its base model, and give the folder of the result.")
    configs = [_read_json(name, folder / "config.json")]
    while configs:
        config = configs.pop()
        for setting in _REFUSED_SETTINGS:
            if config.get(setting):
                raise ModelError(f"The config.json of {name!r} sets {setting}. Choose a model with plain weights.")
        configs += [part for part in config.values() if isinstance(part, dict)]


def _weight_files(name: str, folder: Path) -> list[Path]:
    """Return the files that `from_pretrained` reads the weights from."""
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if not (folder / _WEIGHT_INDEX).is_file():
        raise ModelError(
            f"{name!r} has no {_WEIGHTS}. Other formats can run code when they are loaded, so Hushgrad reads none. "
            "If you trust the model, load it with transformers and write it to a folder with save_pretrained."
        )
    weight_map = _read_json(name, folder / _WEIGHT_INDEX).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    present = {file.name for file in folder.glob("*.safetensors")}
    if not shards or not present.issuperset(shards):
        raise ModelError(f"The {_WEIGHT_INDEX} of {name!r} must name safetensors files beside it. Get the whole model.")
    return [folder / shard for shard in shards]


def _read_json(name: str, file: Path) -> JsonObject:
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ModelError(f"{name!r} has no readable {file.name}. Give a folder that save_pretrained wrote.")
    return document


def lora_targets(model: nn.Module) -> list[str]:
    """Return the names of the linear layers but the output or, in a network that has none, of its convolutions."""
    output = model.get_output_embeddings() if isinstance(model, transformers.PreTrainedModel) else None
    excluded = set() if output is None else set(output.modules())
    body = {name: module for name, module in model.named_modules() if module not in excluded}
    linear = [name for name, module in body.items() if isinstance(module, nn.Linear | transformers.Conv1D)]
    return linear or [name for name, module in body.items() if isinstance(module, nn.Conv2d) and module.groups == 1]
