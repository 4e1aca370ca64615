"""`hushgrad coordinate`: the coordinator of a deployment."""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushgrad import checks
from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.options import option
from hushgrad.errors import OutputError, SettingError
from hushgrad.files import check_run_folder
from hushgrad.flower.addresses import Address
from hushgrad.flower.installation import isolate_flower

if TYPE_CHECKING:
    from hushgrad.flower.hosting import Hosted

_DEFAULT_VALID_DAYS = 7
_valid_days = partial(checks.number, constraint="above 0 and at most 365", holds=lambda x: 0 < x <= 365)
_INVITING = Bundle(
    "To invite sites, in place of a manifest",
    {
        "target": options.Target,
        "unit": Annotated[
            str | None, option("--unit", "COLUMN", "The column that says whose each row is, or row for one each.")
        ],
        "epsilon": options.Epsilon,
        "sites": Annotated[list[str] | None, option("--site", "NAME", "A site to invite. Give it once for each.")],
        "address": Annotated[
            str | None, option("--address", "HOST:PORT", "Where sites reach this machine. Without it, only from here.")
        ],
        "name": Annotated[str | None, option("--name", "TEXT", "What the terms call the study.")],
        "valid_days": Annotated[
            float | None, option("--valid-days", "DAYS", "How long an unused invitation works (7).", _valid_days)
        ],
        "key_holder": Annotated[
            str | None,
            option("--key-holder", "NAME", "Aggregate by homomorphic encryption, and invite its key holder."),
        ],
        "drop": options.Drop,
        "schema": options.Schema,
        "task": options.TaskKind,
        "model": Annotated[str | None, option("--model", "NAME", "A built-in model for tables, as for `train`.")],
        "holdout": Annotated[
            float | None, option("--holdout", "P", "The fraction of its units that each site tests on (0.2).")
        ],
        "evaluation_epsilon": Annotated[
            float | None,
            option("--evaluation-epsilon", "E", "A part of --epsilon for released test metrics.", checks.positive),
        ],
        "delta": options.Delta,
        "trust": Annotated[
            str | None, option("--trust", "NAME", "distributed (the default from three sites on) or local.")
        ],
        **federated.FEDERATION.only("rounds", "sites_per_person", "tolerate_corrupt", "tolerate_dropout").options,
    },
)


def coordinate(
    inviting: Annotated[Given, _INVITING],
    manifest: Annotated[
        Path | None, typer.Argument(metavar="[MANIFEST]", help="A manifest that all parties share already.")
    ] = None,
    folder: deployment.Folder = Path("hushgrad-coordinator"),
    listen: Annotated[
        str | None,
        option(
            "--listen",
            "HOST:PORT",
            "Where to listen, such as 0.0.0.0:8443. By default the port of --address, or any free one of 127.0.0.1.",
        ),
    ] = None,
    out: options.Out = Path("run"),
    preflight: Annotated[
        bool, typer.Option("--preflight", help="Only say which sites are ready. This spends nothing.")
    ] = False,
    timeout: deployment.Timeout = None,
    wait: Annotated[float, option("--wait", "SECONDS", "How long to wait for missing sites.", checks.positive)] = 600,
    quorum: Annotated[
        int | None,
        option(
            "--quorum",
            "N",
            "Wait whenever fewer sites are there. By default all but the dropouts that secure aggregation tolerates, "
            "or without it a majority.",
            checks.count,
        ),
    ] = None,
    resume: options.Resume = False,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Invite sites, or take those of a manifest, and train with them over TLS. The coordinator holds no data.

    \b
    hushgrad coordinate --target died --unit patient --epsilon 1 \\
        --site north --site south --site west --address hub.example.org:8443

    After any stop, the same command goes on with the invited sites.
    """
    if manifest is None:
        _check_inviting(inviting)
    elif inviting:
        flags = ", ".join("--site" if name == "sites" else flag_of(name) for name in inviting)
        raise SettingError(f"A manifest holds its own settings. Leave out {flags}.")
    listen_at = None if listen is None else Address.parse(listen)
    isolate_flower()

    from hushgrad.deployment import Coordinator, Manifest
    from hushgrad.flower.hosting import ANY_FREE_PORT, is_unfinished
    from hushgrad.flower.superlink import SuperLink

    with deployment.unwinding_on_termination():
        with output.prints_to_stderr(), ExitStack() as stack:
            if manifest is None:
                overwrite = overwrite and not resume
                link, agreed = stack.enter_context(_hosting(inviting, folder, listen_at, out, overwrite=overwrite))
                resume = not overwrite
            else:
                agreed = Manifest.read(manifest)
                link = stack.enter_context(SuperLink(listen_at or ANY_FREE_PORT, folder))
                output.tell(f"Listening at {link.address}.")
            coordinator = Coordinator(
                agreed,
                link,
                out.absolute(),
                folder=folder,
                timeout=timeout,
                wait=wait,
                quorum=quorum,
                resume=resume,
                overwrite=overwrite,
                force=force,
                progress=output.tell,
            )
            if preflight:
                states = coordinator.check()
            else:
                if manifest is None and (overwrite or not (is_unfinished(out) or (out / "release").exists())):
                    # People may take days to approve.
                    output.tell("The run begins when every site has approved them.")
                    while set(coordinator.check().values()) != {"ready"}:
                        pass
                result = coordinator.run()
        if preflight:
            _report_readiness(states, as_json=as_json)
        else:
            deployment.report(result, out, as_json=as_json)


def _check_inviting(given: Given) -> None:
    needed = {"target": "--target", "unit": "--unit", "epsilon": "--epsilon", "sites": "--site for each site"}
    missing = [flag for name, flag in needed.items() if not given.get(name)]
    if missing:
        raise SettingError(f"To invite sites, give {', '.join(missing)}. Or give a manifest.")
    checks.choice("--trust", given.get("trust", "local"), ("distributed", "local"))


def _hosting(
    given: Given, folder: Path, listen: Address | None, out: Path, *, overwrite: bool
) -> "AbstractContextManager[Hosted]":
    """Return a context that yields once the invited sites have enrolled."""
    from hushgrad.deployment.enrolment.invitation import Proposal
    from hushgrad.flower.hosting import earlier_enrolment, hosting, is_unfinished

    address = Address.parse(given.pop("address")) if "address" in given else None
    valid_days = given.pop("valid_days", _DEFAULT_VALID_DAYS)
    proposal = Proposal.create(**given)
    earlier = None if overwrite else earlier_enrolment(folder, proposal, address)
    if earlier is None:
        check_run_folder(out, overwrite=overwrite)
        if is_unfinished(out):
            raise OutputError(
                f"{str(out)!r} holds an unfinished run, which its sites have paid for. To go on with it, give its "
                "--folder and --resume. To invite sites anew, choose another --out."
            )
    return hosting(folder, proposal, earlier, address=address, listen=listen, valid_days=valid_days, say=output.tell)


def _report_readiness(states: dict[str, str], *, as_json: bool) -> None:
    """Print each site's state, or raise if any is not ready."""
    text = "\n".join(f"{name}: {state}" for name, state in states.items())
    if set(states.values()) != {"ready"}:
        raise SettingError(f"Not every site is ready.\n{text}")
    output.result({"sites": states, "internal": []}, text, as_json=as_json)
