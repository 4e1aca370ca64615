"""Every option, spelt once. A value that is wrong whatever the data is refused here, before torch loads."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hushgrad import checks
from hushgrad.cli.bundles import Bundle


def option(flag: str, metavar: str, text: str, check: Callable[[str, Any], Any] | None = None) -> Any:
    """Return a Typer option whose value, if one is given, goes through `check(flag, value)`."""

    def checked(value: Any) -> Any:
        return value if check is None or value is None else check(flag, value)

    return typer.Option(flag, metavar=metavar, help=text, callback=checked)


def _sampler_name(flag: str, name: str) -> str:
    # Not at the top, so that --help does not wait for SciPy.
    from hushgrad.accounting.events import SAMPLING_OPTIONS

    return checks.choice(flag, name, SAMPLING_OPTIONS)


_probability = partial(checks.number, constraint="above 0 and below 1", holds=lambda x: 0 < x < 1)
_fraction = partial(checks.number, constraint="above 0 and at most 1", holds=lambda x: 0 < x <= 1)
_non_negative = partial(checks.number, constraint="a finite number of at least 0", holds=lambda x: 0 <= x < math.inf)

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A table (CSV, TSV, JSONL, Parquet or xlsx), a folder with a subfolder of images for each class, a "
        "folder of IDX files, an .npz file, file.py:function, or example:adult.",
    ),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run or release folder.")]
GuaranteeFile = Annotated[
    Path | None, typer.Argument(metavar="FILE", help="A guarantee.json, or a run or release folder.")
]

Epsilon = Annotated[
    float | None,
    option("--epsilon", "E", "The privacy budget: 1 is strong, 3 moderate, 8 weak.", checks.positive),
]
NoiseMultiplier = Annotated[
    float | None,
    option("--noise-multiplier", "Z", "The noise's standard deviation over the clipping norm.", _non_negative),
]
Delta = Annotated[
    float | None,
    option("--delta", "D", "By default 1e-5, or 1/(10N) for N units if that is smaller.", _probability),
]
Epochs = Annotated[
    float | None, option("--epochs", "N", "Passes over the data. By default the model's own.", checks.positive)
]
Steps = Annotated[int | None, option("--steps", "N", "Noised steps, in place of --epochs.", checks.count)]
BatchSize = Annotated[
    int | None,
    option("--batch-size", "N", "Expected units in a step. A built-in model takes at most an eighth.", checks.count),
]
DatasetSize = Annotated[
    int | None,
    option(
        "--dataset-size",
        "N",
        "A public figure for the number of units, which keeps the true one private.",
        checks.count,
    ),
]
SampleRate = Annotated[
    float | None,
    option("--sample-rate", "Q", "A unit's probability of joining a step, in place of --batch-size.", _fraction),
]
Adjacency = Annotated[
    str | None,
    option("--adjacency", "NAME", "How neighbouring data sets differ: add-remove, zero-out or replace."),
]
Sampling = Annotated[
    str | None,
    option(
        "--sampling",
        "NAME",
        "How batches are drawn: poisson (the default), or fixed, which needs about twice the noise.",
        _sampler_name,
    ),
]
Noise = Annotated[
    str | None,
    option(
        "--noise",
        "NAME",
        "gaussian, or correlated across steps, which suits small batches and few epochs. By default the model's own.",
        partial(checks.choice, choices=("gaussian", "correlated")),
    ),
]
Method = Annotated[str | None, option("--method", "NAME", "The accountant: pld (the default) or rdp.")]

Model = Annotated[
    str | None,
    option(
        "--model",
        "NAME",
        "For a table, interactions (the default), linear or mlp. For arrays, linear, mlp, cnn or scatter. For "
        "text, chats and image files, a pretrained model's id on the Hugging Face hub, or its folder.",
    ),
]
Adapt = Annotated[
    str | None,
    option(
        "--adapt",
        "NAME",
        "Which weights of a pretrained model to train: head (a classifier's default), lora or full.",
        partial(checks.choice, choices=("head", "lora", "full")),
    ),
]
Classes = Annotated[
    int | None,
    option(
        "--classes",
        "N",
        "The number of classes of an .npz file or IDX folder. Otherwise it is learned under the budget.",
        partial(checks.count, least=2),
    ),
]
Clip = Annotated[
    float | None, option("--clip", "C", "The clipping norm: the bound on one unit's gradient (1).", checks.positive)
]
Clipping = Annotated[
    str | None,
    option("--clipping", "NAME", "flat (the default), per-layer, adaptive or automatic, each starting from --clip."),
]
LearningRate = Annotated[
    float | None,
    option("--learning-rate", "R", "The learning rate at the first step. By default the model's own.", checks.positive),
]
MicrobatchSize = Annotated[
    int | None, option("--microbatch-size", "N", "Examples in memory at once. By default chosen to fit.", checks.count)
]
Device = Annotated[
    str | None,
    option("--device", "NAME", "Where to run: cpu (the default), or cuda, which pretrained models use if present."),
]
InsecureSeed = Annotated[
    int | None,
    option(
        "--insecure-seed",
        "N",
        "Make the run repeatable, for experiments. This voids the guarantee.",
        partial(checks.count, least=0),
    ),
]

Unit = Annotated[
    str | None,
    option("--unit", "COLUMN", "Whose each row is: that person is protected. Or row, if each row is one person."),
]
Target = Annotated[str | None, option("--target", "COLUMN", "The column of a table to predict.")]
Text = Annotated[
    str | None,
    option("--text", "COLUMN", "A column of free text, for a pretrained model. Without --target, it learns the text."),
]
Image = Annotated[
    str | None, option("--image", "COLUMN", "A column of image files' paths, relative to the table's folder.")
]
Chat = Annotated[
    str | None, option("--chat", "COLUMN", "A column of conversations, each a list of roles and contents, to tune on.")
]
MaxLength = Annotated[
    int | None,
    option("--max-length", "N", "The most tokens that are read of a text or a chat. The rest is cut.", checks.count),
]
Test = Annotated[
    Path | None, option("--test", "FILE", "A table to test on. Without it, some units are held out at random.")
]
Drop = Annotated[list[str] | None, option("--drop", "COLUMN", "A column not to learn from. May be repeated.")]
Schema = Annotated[
    Path | None, option("--schema", "FILE", "What is public about the columns. The rest is learned under the budget.")
]
TaskKind = Annotated[
    str | None,
    option(
        "--task",
        "NAME",
        "classification or regression. By default the schema or noised counts of the target decide.",
        partial(checks.choice, choices=("classification", "regression")),
    ),
]
Holdout = Annotated[
    float | None,
    option("--holdout", "P", "Without --test, each unit's probability of being held out (0.2).", _non_negative),
]
Combine = Annotated[
    str | None, option("--combine", "NAME", "How a unit's gradients are joined: mean (the default) or sum.")
]
Cap = Annotated[int | None, option("--cap", "N", "The most examples of one unit in a step.", checks.count)]
Views = Annotated[int | None, option("--views", "N", "Augmented views of each example to average (1).", checks.count)]
MovingAverage = Annotated[
    float | None, option("--moving-average", "DECAY", "Release a moving average of the weights.", _probability)
]
Validate = Annotated[
    bool, typer.Option("--validate", help="Stop early and keep the best weights, by noised scores on the test data.")
]
Diagnostics = Annotated[
    bool, typer.Option("--diagnostics", help="Spend 5% of the budget on releasable figures about the clipping.")
]
InitFrom = Annotated[
    Path | None, option("--init-from", "RUN", "Start from an earlier release's weights, and inherit its spend.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the unfinished run in --out, if there is one.")]
Parallel = Annotated[
    str | None,
    option("--parallel", "NAME", "Under torchrun, the ranks' data: auto (the default), replicated, sharded or off."),
]
ShardModel = Annotated[
    bool, typer.Option("--shard-model", help="Under torchrun, split the model's weights among the ranks.")
]
FirstSeed = Annotated[
    int | None, option("--insecure-seed", "N", "The first seed; by default 0.", partial(checks.count, least=0))
]
LossLimit = Annotated[
    float | None, option("--loss-limit", "L", "Hold each example's loss within 0 and L (5).", checks.positive)
]
Group = Annotated[str | None, option("--group", "COLUMN", "The field to break results down by.")]
LedgerFile = Annotated[Path | None, option("--ledger", "FILE", "Charge the population's budget in this file.")]
Force = Annotated[bool, typer.Option("--force", help="Run even if the noise looks hopeless.")]

Columns = Annotated[
    str | None, option("--columns", "A,B,...", "The name of every column, in order, of a table that has no header.")
]
Separator = Annotated[
    str | None, option("--separator", "CHAR", "Between cells, such as ';' or tab. By default the header shows it.")
]
DecimalComma = Annotated[bool, typer.Option("--decimal-comma", help="Numbers are written as 1.234,5.")]
DecimalPoint = Annotated[bool, typer.Option("--decimal-point", help="Numbers are written as 1,234.5.")]
Encoding = Annotated[str | None, option("--encoding", "NAME", "Such as cp1252 or utf-16. By default utf-8.")]
SkipRows = Annotated[
    int | None,
    option("--skip-rows", "N", "Rows to pass over at the top. A title needs none.", partial(checks.count, least=0)),
]
Sheet = Annotated[str | None, option("--sheet", "NAME", "Which sheet of a workbook to read.")]
DateFormat = Annotated[
    str | None, option("--date-format", "PATTERN", "For dates that do not begin with the year, such as '%d/%m/%Y'.")
]
Ids = Annotated[
    str | None,
    option("--ids", "NAME", "Whether ids such as 007 and 7, or a1 and A1, are one unit (loose) or two (exact)."),
]

Out = Annotated[Path, option("--out", "FOLDER", "Where to write release/ and internal/.")]
InternalOut = Annotated[Path, option("--out", "FOLDER", "Where to write internal/, with the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in that folder.")]
OverwriteFile = Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

DATA = Bundle(
    "Data and model",
    {
        "target": Target,
        "text": Text,
        "image": Image,
        "chat": Chat,
        "unit": Unit,
        "test": Test,
        "group": Group,
        "drop": Drop,
        "schema": Schema,
        "task": TaskKind,
        "holdout": Holdout,
        "model": Model,
        "adapt": Adapt,
        "max_length": MaxLength,
        "classes": Classes,
    },
)
FORMAT = Bundle(
    "How a table was saved",
    {
        "columns": Columns,
        "separator": Separator,
        "decimal_comma": DecimalComma,
        "decimal_point": DecimalPoint,
        "encoding": Encoding,
        "skip_rows": SkipRows,
        "sheet": Sheet,
        "date_format": DateFormat,
        "ids": Ids,
    },
)
PRIVACY = Bundle(
    "Privacy",
    {
        "epsilon": Epsilon,
        "delta": Delta,
        "noise_multiplier": NoiseMultiplier,
        "dataset_size": DatasetSize,
        "adjacency": Adjacency,
        "combine": Combine,
        "cap": Cap,
        "ledger": LedgerFile,
    },
)
TRAINING = Bundle(
    "Training",
    {
        "epochs": Epochs,
        "steps": Steps,
        "batch_size": BatchSize,
        "clip": Clip,
        "clipping": Clipping,
        "learning_rate": LearningRate,
        "sampling": Sampling,
        "noise": Noise,
        "views": Views,
        "moving_average": MovingAverage,
        "validate": Validate,
        "diagnostics": Diagnostics,
        "init_from": InitFrom,
        "parallel": Parallel,
        "microbatch_size": MicrobatchSize,
        "device": Device,
    },
)
