"""The figures of a study, as plain data. An estimate is None where no run finished to give it."""

from dataclasses import dataclass

from hushgrad.accounting import Guarantee
from hushgrad.analysis.error_split import StepError, least_error
from hushgrad.analysis.experiments.estimates import IntervalEstimate
from hushgrad.analysis.experiments.measures import MEASURES, QualityMeasure

ARMS = {"ordinary": "Ordinary", "clipping_only": "Clipping only", "noise_only": "Noise only", "private": "Private"}


Quantiles = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class GradientSnapshot:
    """The per-sample gradients before one step, pooled over the seeds.

    A cosine is None where a mean is too short for the probes to find its direction.

    Attributes:
        threshold: The clipping norm at this step.
        clip_rate: The fraction of units above the clipping norm, whether or not this arm clips them.
        norms: Quantiles of the units' gradient norms before clipping, as "p10", "p50", "p90" and "p99".
        layer_norms: The same quantiles for each layer.
        cosine: Between the clipped and the true mean gradient, whether or not this arm clips.
        reversed: Whether `cosine` is significantly below zero, allowing for the number of probes.
        update_cosine: Between the step that the optimizer took and the true direction of descent.
        uphill: Whether `update_cosine` is significantly below zero.
        errors: The one-step error at each clipping norm of the grid, in the private arm only.
    """

    step: int
    threshold: float
    clip_rate: float
    norms: Quantiles
    layer_norms: dict[str, Quantiles]
    cosine: float | None
    reversed: bool
    update_cosine: float | None
    uphill: bool
    errors: tuple[StepError, ...]

    @property
    def best_clip(self) -> float | None:
        """The clipping norm with the least one-step error, or None if none was tried."""
        return least_error(self.errors).clip if self.errors else None


@dataclass(frozen=True)
class TriedRate:
    """A learning rate that the search tried, with its validation score, which is None if the run failed."""

    learning_rate: float | None
    score: float | None


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One way to train, over all the seeds.

    Attributes:
        tried: The learning rates that the search tried, the starting one first.
        rate_gain: What the chosen rate gained over the starting one on the scored part, for the first seed alone.
        failed: Runs whose weights, gradients or held-out loss stopped being finite. No estimate includes them.
        course: The gradients at each probed step.
        seconds: The median running time of one training, without probes and scoring.
    """

    learning_rate: float | None
    tried: tuple[TriedRate, ...]
    rate_gain: IntervalEstimate | None
    runs: int
    failed: int
    accuracy: IntervalEstimate | None
    auc: IntervalEstimate | None
    r2: IntervalEstimate | None
    loss: IntervalEstimate | None
    clip_rate: IntervalEstimate | None
    seconds: float | None
    course: tuple[GradientSnapshot, ...]


@dataclass(frozen=True, kw_only=True)
class PrivacyCost:
    """Paired differences in the study's measure. Above zero is worse: less accuracy, or more loss.

    Attributes:
        total: From the ordinary arm to the private one.
        clipping: From ordinary to clipping only.
        noise: From clipping only to private.
        noise_alone: From ordinary to noise only.
        cause: "clipping" or "noise", if that one surely costs something and surely costs more than the other.
    """

    total: IntervalEstimate | None
    clipping: IntervalEstimate | None
    noise: IntervalEstimate | None
    noise_alone: IntervalEstimate | None
    cause: str | None


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """Scores beside the four arms', and paired differences in which above zero is worse. None was not measured.

    Attributes:
        of_table: Whether the model reads a table's columns, so that trees could stand beside it.
        trees: The score of boosted trees on a table's raw cells, without privacy. It needs scikit-learn, and an
            encoding that was learned.
        encoded_trees: That of the same trees on the encoded cells.
        calibrated: That of the private arm after the noised calibration that ends a real run.
        encoding: From `trees` to `encoded_trees`.
        form: From `encoded_trees` to the ordinary arm.
        calibration: From the private arm to `calibrated`.
    """

    of_table: bool
    trees: IntervalEstimate | None
    encoded_trees: IntervalEstimate | None
    calibrated: IntervalEstimate | None
    encoding: IntervalEstimate | None
    form: IntervalEstimate | None
    calibration: IntervalEstimate | None


@dataclass(frozen=True, kw_only=True)
class GroupFigures:
    """One group's figures in one arm. `clip_rate` and `median_norm` are of its training units, over the whole run."""

    accuracy: IntervalEstimate | None
    auc: IntervalEstimate | None
    r2: IntervalEstimate | None
    loss: IntervalEstimate | None
    clip_rate: IntervalEstimate | None
    median_norm: IntervalEstimate | None


@dataclass(frozen=True, kw_only=True)
class GroupCost:
    """What privacy costs one group or class.

    Attributes:
        examples: The number of its scored examples.
        pays_more: Whether it loses significantly, and significantly more than the rest, allowing for the number of
            groups.
    """

    name: str
    examples: int
    arms: dict[str, GroupFigures]
    lost: PrivacyCost
    pays_more: bool


@dataclass(frozen=True, kw_only=True)
class SettingComparison:
    """Another private setting at the same epsilon and delta. A gain is over the private arm: above zero is better."""

    name: str
    unit: str
    arm: Arm
    gain: IntervalEstimate | None
    gain_by_group: dict[str, IntervalEstimate | None]


@dataclass(frozen=True, kw_only=True)
class StudyProtocol:
    """How a study was run.

    `size`, `batch_size` and `probe_size` count units. `chosen_by` is the key of the measure that chose learning
    rates.
    """

    epsilon: float
    seeds: tuple[int, ...]
    clip: str
    optimizer: str
    unit: str
    size: int
    batch_size: int
    steps: int
    sampling: str
    noise_multiplier: float
    tuned: bool
    chosen_by: str
    has_test_data: bool
    validation_examples: int
    scored_examples: int
    probe_size: int
    plain_autograd: bool
    contribution: str = "gradient"
    federation: str | None = None

    @property
    def step(self) -> str:
        """The word for one step of this kind of training."""
        return "step" if self.federation is None else "round"


@dataclass(frozen=True, kw_only=True, eq=False)
class StudyResults:
    """All the figures of a study. No guarantee covers them.

    Attributes:
        measure: "accuracy", "auc", "r2" or "loss".
        arms: By "ordinary", "clipping_only", "noise_only" and "private".
        majority_baseline: The accuracy of always giving the commonest class.
        lost: What clipping and noise cost, in that measure.
        lost_in_loss: As `lost`, but always in the held-out loss.
        gaps: What a table's encoding and its model's form cost, and the calibrated model's score. None for a task that
            has neither columns nor a calibration.
        group_kind: "group" if the task has groups, and otherwise "class".
        errors: The private arm's one-step error at each clipping norm of a grid, averaged over its steps.
        planned_guarantee: What a real run with the private arm's settings would have. It is marked void.
    """

    measure: str
    majority_baseline: float | None
    arms: dict[str, Arm]
    lost: PrivacyCost
    lost_in_loss: PrivacyCost
    group_kind: str
    groups: tuple[GroupCost, ...]
    errors: tuple[StepError, ...]
    comparisons: tuple[SettingComparison, ...]
    protocol: StudyProtocol
    planned_guarantee: Guarantee
    gaps: Gaps | None = None

    def ranked_groups(self) -> list[GroupCost]:
        """Return the groups, with those that lose most first."""
        return sorted(self.groups, key=lambda group: -group.lost.total.value if group.lost.total else 0)

    def hardest_hit(self) -> list[GroupCost]:
        """Return the groups that lose significantly more than the rest, with the worst first."""
        return [group for group in self.ranked_groups() if group.pays_more]

    def score(self, figures: Arm | GroupFigures) -> IntervalEstimate | None:
        """Return the level of an arm, or of a group in an arm, in the study's measure."""
        return getattr(figures, self.measure)

    @property
    def primary_measure(self) -> QualityMeasure:
        """The measure that `measure` names."""
        return MEASURES[self.measure]

    @property
    def chance(self) -> float | None:
        """The score of a model that learned nothing, or None if the measure has no such level."""
        return self.majority_baseline if self.measure == "accuracy" else self.primary_measure.chance[1]

    @property
    def groups_are_scored(self) -> bool:
        """Whether any group has a score. Classes have none under AUC, which needs two."""
        return any(self.score(figures) for group in self.groups for figures in group.arms.values())
