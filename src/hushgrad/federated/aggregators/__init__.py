"""Rules that turn one round's updates into one: the mean, and Byzantine-robust aggregators.

All but the mean may be given only updates that are already private.
"""

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators.base import Aggregate, Aggregator
from hushgrad.federated.aggregators.classical import Krum, Mean, Median, MultiKrum, TrimmedMean, TrimmingAggregator
from hushgrad.federated.aggregators.noise_aware import NoiseAware

AGGREGATORS: dict[str, type[Aggregator]] = {
    rule.name: rule for rule in (Mean, Median, TrimmedMean, Krum, MultiKrum, NoiseAware)
}

__all__ = [
    "AGGREGATORS",
    "Aggregate",
    "Aggregator",
    "Krum",
    "Mean",
    "Median",
    "MultiKrum",
    "NoiseAware",
    "TrimmedMean",
    "as_aggregator",
]


def as_aggregator(aggregator: str | Aggregator) -> Aggregator:
    """Return an `Aggregator` as it is, or a new one by name. "krum:0.3" gives the fraction of Byzantine clients too."""
    if isinstance(aggregator, Aggregator):
        return aggregator
    name, colon, fraction = aggregator.partition(":") if isinstance(aggregator, str) else (aggregator, "", "")
    rule = AGGREGATORS[checks.choice("aggregator", name, AGGREGATORS)]
    if not colon:
        return rule()
    if not issubclass(rule, TrimmingAggregator):
        raise SettingError(f"aggregator {name!r} takes no setting, but is given {fraction!r}. Leave out the colon.")
    try:
        faulty = float(fraction)
    except ValueError:
        raise SettingError(f"aggregator must end in a fraction, as in '{name}:0.2', but is {aggregator!r}.") from None
    return rule(faulty=faulty)
