"""`hushgrad export`."""

from pathlib import Path
from typing import Annotated

from hushgrad.cli import options, output
from hushgrad.cli.derived_files import check_derived_file, load_release

Out = Annotated[Path, options.option("--out", "FILE", "The .onnx file to write.")]


def export(run: options.Run, out: Out, overwrite: options.OverwriteFile = False, as_json: options.Json = False) -> None:
    """Write a table model as one ONNX file, which takes raw columns. This costs no privacy.

    The file holds the encoding and the calibration, and has the guarantee in its metadata.
    """
    check_derived_file(out, ".onnx", overwrite=overwrite)
    release = load_release(run)
    inputs = release.export(out, overwrite=overwrite)
    outputs = ["prediction"] if release.classes is None else ["prediction", "probabilities"]
    lines = [
        f"Wrote {out}. Each input has one value for each row, with NaN or an empty text where it is missing:",
        *(f"  {kind:<8}{name!r}" for name, kind in inputs.items()),
        f"Outputs: {', '.join(outputs)}.",
    ]
    summary = {"out": str(out), "inputs": inputs, "outputs": outputs, "classes": release.class_names}
    output.result(summary, "\n".join(lines), as_json=as_json)
