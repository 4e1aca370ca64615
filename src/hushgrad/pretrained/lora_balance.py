"""Balancing a language model's LoRA adapters, so that noise harms the model as much through each of them.

The layers of a pretrained model differ ten thousand times in how much a change of their weights moves its output. With
adapters all alike, a few layers take most of the clipping norm and suffer most from the noise, while the others hardly
learn. So each layer's gradient norm is measured, on a passage that is fixed here, and never on the records.

The result is that of giving each adapter its own `lora_alpha`. Not every server reads such a pattern, so the same is
done by the first factor's initial size, gradient and learning rate, and the trained adapter is an ordinary one.
"""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.aliases import KeywordArguments
from hushgrad.feasibility import RATE_FACTOR
from hushgrad.gradients import internals
from hushgrad.gradients.factors import Outer
from hushgrad.pretrained.base import LORA_ALPHA, LORA_RANK, BaseModel, lora_targets, transformers

# By how many nats a token the noise of a whole run would raise the loss, were the model quadratic in its weights.
_HARM = 0.15
# A layer that the passage hardly uses may matter more to other texts.
_MAX_PACE = 8
_ROW_TOKENS = 32
_MAX_ROWS = 6
_PASSAGE = (
    "The river rose in the night, and by morning the lower fields were under water. Nobody in the village was hurt, "
    "but the bridge will stay closed until Friday. Could you tell me how to get to the station? Yes, of course. Take "
    "the second street on the left, and it's about 300 metres further on. Thanks a lot! To install the program, unpack "
    "the archive and run the setup script. If an error appears, check that version 2.4 or later is on your path. She "
    "had never liked the old house, with its narrow stairs and cold rooms; yet when the day came to leave, she stood "
    "at the gate and wept. Prices rose by 3% last year, according to a report published on Monday. The minister said "
    "that the government would not change its plans. Plants use light to turn water and carbon dioxide into sugar. "
    "This process, called photosynthesis, also releases the oxygen that we breathe."
)


@dataclass(frozen=True)
class AdapterBalance:
    """How large a model's adapters are.

    Attributes:
        gain: What every adapter's first factor is multiplied by at the start.
        weight_scale: The root mean square of a typical first factor, after that.
        paces: For each adapted layer, a further factor on its first factor's initial size,
            gradient and learning rate.
    """

    gain: float
    weight_scale: float
    paces: dict[str, float]

    @classmethod
    def of(cls, base: BaseModel, tokenizer: "transformers.PreTrainedTokenizerBase", context: float) -> "AdapterBalance":
        """Return the balance for `base`, which reads at most `context` tokens. It takes one pass through the model."""
        tokens = tokenizer(_PASSAGE, add_special_tokens=False, verbose=False)["input_ids"]
        width = int(min(_ROW_TOKENS, context, len(tokens)))
        rows = torch.tensor(tokens).unfold(0, width, width)[:_MAX_ROWS]
        found = squared_gradient_norms(base.load(transformers.AutoModelForCausalLM, mapped=True), rows)
        known = {name: value for name, value in found.items() if 0 < value < math.inf}
        # PEFT draws an adapter's first factor uniformly, within one over the root of its layer's width.
        usual_scale = 1 / math.sqrt(3 * base.config().get_text_config().hidden_size)
        if not known:
            return cls(1.0, usual_scale, dict.fromkeys(found, 1.0))
        typical = statistics.median(known.values())
        # Noise moves both factors by their scale s. That changes each weight with a variance of 2 r (alpha / r)^2 s^4,
        # and the loss by half that times the squared gradient norm.
        scale = (_HARM * LORA_RANK / (len(found) * typical * LORA_ALPHA**2)) ** 0.25
        gain = _rounded(scale / usual_scale, steps=4)
        paces = {name: min(_MAX_PACE, _rounded(math.sqrt(typical / known.get(name, typical)))) for name in found}
        return cls(gain, gain * usual_scale, paces)

    def apply(self, model: Any) -> None:
        """Balance the new adapters of a `peft.PeftModel`, for the optimizer that `tasks.adam` makes."""
        for name, pace in self.paces.items():
            (first_factor,) = model.get_base_model().get_submodule(name).lora_A.values()
            with torch.no_grad():
                first_factor.weight.mul_(self.gain * pace)
            setattr(first_factor.weight, RATE_FACTOR, pace)
            if pace != 1:
                first_factor.register_forward_hook(partial(_scale_gradient, pace))


def squared_gradient_norms(model: nn.Module, rows: Tensor) -> dict[str, float]:
    """Return the squared norm of the loss's gradient by the weights of each layer that LoRA adapts, for each token.

    The loss is summed over the `rows` of tokens. No weight's gradient is built, and `model` is of no use afterwards.
    """
    squares = dict.fromkeys(lora_targets(model), 0.0)
    # The weights are frozen, so it takes this to make a backward pass.
    zero = torch.zeros((), requires_grad=True)

    def measure(name: str, inputs: Tensor, gradient: Tensor) -> None:
        all_rows = Outer(gradient.flatten(0, -2)[None].float(), inputs.flatten(0, -2)[None].float())
        squares[name] += all_rows.measure().norms.item() ** 2

    def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output + zero
        output.register_hook(partial(measure, name, inputs[0].detach()))
        return output

    for name in squares:
        model.get_submodule(name).register_forward_hook(partial(watch, name))
    with torch.enable_grad(), _InFloat32():
        logits = model.requires_grad_(False)(input_ids=rows, use_cache=False).logits
        F.cross_entropy(logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten(), reduction="sum").backward()
    return {name: value / rows[:, 1:].numel() for name, value in squares.items()}


class _InFloat32(internals.DispatchMode):
    """Widens weights of 16 bits for each kernel that reads them. Autograd keeps no wide copy, so memory stays small."""

    def __torch_dispatch__(
        self, func: internals.Operator, types: Collection[type], args: Any = (), kwargs: KeywordArguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not func.is_view and not internals.written_operands(func, args, kwargs):
            args = [_widened(argument) for argument in args]
        return func(*args, **kwargs)


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value


def _scale_gradient(factor: float, _: nn.Module, __: object, output: Tensor) -> Tensor:
    """Return the same values, through which the gradient is multiplied by `factor`."""
    return torch.lerp(output.detach(), output, factor)


def _rounded(factor: float, steps: int = 1) -> float:
    """Round to one of so many `steps` in each doubling, so that unlike processors agree on the learning rates."""
    return 2 ** (round(steps * math.log2(factor)) / steps)
