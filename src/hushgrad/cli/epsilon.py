"""`hushgrad epsilon`: the cost of a plan, or of a stored guarantee."""

from hushgrad.cli import options, output
from hushgrad.cli.question import accounting_settings
from hushgrad.errors import SettingError


def epsilon(
    file: options.GuaranteeFile = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    batch_size: options.BatchSize = None,
    dataset_size: options.DatasetSize = None,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    delta: options.Delta = None,
    adjacency: options.Adjacency = None,
    sampling: options.Sampling = None,
    method: options.Method = None,
    as_json: options.Json = False,
) -> None:
    """Compute the epsilon of a plan, or recompute a guarantee's.

    Give FILE alone, or --noise-multiplier with a rate and a length.
    """
    from hushgrad import accounting
    from hushgrad.accounting.render import breakdown
    from hushgrad.cli.summaries import epsilon_summary, guarantee_summary

    if file is not None:
        given = (sample_rate, batch_size, dataset_size, steps, epochs, delta, adjacency, sampling, method)
        if any(value is not None for value in (noise_multiplier, *given)):
            raise SettingError("A guarantee is recomputed from its file alone. Give FILE or settings, not both.")
        guarantee = accounting.Guarantee.read(file)
        data, text = guarantee_summary(guarantee)
        output.result(data, "\n".join([text, *breakdown(guarantee)]), as_json=as_json)
        return
    if noise_multiplier is None:
        raise SettingError(
            "Give a guarantee's FILE, or a plan such as: "
            "--noise-multiplier 1.1 --batch-size 512 --dataset-size 60000 --epochs 20"
        )
    plan = accounting_settings(
        sample_rate=sample_rate,
        batch_size=batch_size,
        dataset_size=dataset_size,
        steps=steps,
        epochs=epochs,
        delta=delta,
        adjacency=adjacency,
        sampling=sampling,
        method=method,
    )
    settings = {"noise_multiplier": noise_multiplier, **plan}
    data, text = epsilon_summary(accounting.epsilon(**settings), settings)
    output.result(data, text, as_json=as_json)
