"""The privacy spine: the only code that builds accounting events, draws batches, adds noise or charges a budget.

It rests on three parts with a one-line contract each: `gradients` bounds the sum, `accounting` bounds epsilon, and
`federated.secure` hides the inputs of a sum. An architecture test keeps the layers above from doing its jobs.

To follow DP-SGD, read `accounting.events` and `accounting.plan`, and then these in order:

| Module | What it holds |
|---|---|
| `events` | What a plan releases, as pure functions. Each mechanism is built from its event |
| `sampling` | The samplers that draw secret batches, one for each kind of sampling that the accountant knows |
| `clipping` | The clipping policies, and the quantile estimator of adaptive clipping |
| `noise` | Gaussian and Laplace noise, and how several sums over one batch divide it |
| `dpsgd` | The private step: draw, clip, add noise, and return a `NoisedGradient` |
| `budget` | Charging a ledger, claiming steps before they are taken, and forfeiting those that may have been |
| `assumptions` | What a guarantee says beside its numbers |

The other mechanisms are made of the same parts:

| Module | What it holds |
|---|---|
| `correlated_noise` | Noise of which each step takes back a part, after `accounting.correlation` |
| `diagnostics`, `loss` | Noised figures about the clipping and the loss, released jointly with the gradient |
| `queries` | Counts, sums and histograms over all the data, for preprocessing and calibration |
| `federated_queries`, `heavy_hitters` | The same queries over data at several sites, under each trust model |
| `statistics` | Bounded sums of a model's outputs, for validation and private evaluation |
| `selection` | The private choice among a secret number of trials |
| `client_mechanisms`, `noise_share` | The noise that clients add under local and distributed trust |
| `process_group` | What the spine needs of the processes of a data-parallel run |
"""

from typing import TYPE_CHECKING

from hushgrad import lazy

if TYPE_CHECKING:
    from hushgrad.mechanism.clipping import AdaptiveClip, AutomaticClip, PerLayerClip
    from hushgrad.mechanism.diagnostics import Diagnostics
    from hushgrad.mechanism.dpsgd import GradientMechanism
    from hushgrad.mechanism.loss import NoisedLoss
    from hushgrad.mechanism.noise import GaussianNoise
    from hushgrad.mechanism.queries import Queries, Tokens

_HOMES = {
    "AdaptiveClip": "clipping",
    "AutomaticClip": "clipping",
    "Diagnostics": "diagnostics",
    "GaussianNoise": "noise",
    "GradientMechanism": "dpsgd",
    "NoisedLoss": "loss",
    "PerLayerClip": "clipping",
    "Queries": "queries",
    "Tokens": "queries",
}

__all__ = [
    "AdaptiveClip",
    "AutomaticClip",
    "Diagnostics",
    "GaussianNoise",
    "GradientMechanism",
    "NoisedLoss",
    "PerLayerClip",
    "Queries",
    "Tokens",
]

__getattr__ = lazy.exports(__name__, _HOMES)
