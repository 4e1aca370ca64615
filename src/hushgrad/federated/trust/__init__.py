"""The trust models of a federation. Each is one object that checks the settings, calibrates the noise, states the
guarantee, and builds the server and the clients.

| `trust`         | `protect="client"`    | `protect="record"`    |
|-----------------|-----------------------|-----------------------|
| `"central"`     | `CentralDP`           | refused               |
| `"local"`       | `LocalClientDP`       | `LocalRecordDP`       |
| `"distributed"` | `DistributedClientDP` | `DistributedRecordDP` |

With `noise="correlated"`, `CentralDPInTurns` takes the place of `CentralDP`.
"""

from collections.abc import Sequence

from hushgrad import checks
from hushgrad.accounting import TRUSTS, limits
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.terms import MAX_CLIENTS, MAX_SILOS, FederationSettings
from hushgrad.federated.trust.base import TrustModel
from hushgrad.federated.trust.central import CentralDP
from hushgrad.federated.trust.central_turns import CentralDPInTurns
from hushgrad.federated.trust.distributed import DistributedClientDP, DistributedRecordDP
from hushgrad.federated.trust.local import LocalClientDP, LocalRecordDP

_MODELS: tuple[type[TrustModel], ...] = (
    CentralDP,
    LocalClientDP,
    LocalRecordDP,
    DistributedClientDP,
    DistributedRecordDP,
)


def trust_model(protect: object, trust: object, size: int = 1) -> type[TrustModel]:
    """The trust model of that name, for `size` clients.

    Raises:
        SettingError: if there is none, or it does not take so many clients.
        DataError: if there are no clients.
    """
    checks.choice("protect", protect, ("client", "record"))
    checks.choice("trust", trust, TRUSTS)
    model = next((model for model in _MODELS if (model.protect, model.trust) == (protect, trust)), None)
    if model is None:
        raise SettingError(
            "protect 'record' cannot go with trust 'central': after local steps, one record can change a silo's whole "
            "update, so the server could protect only the whole silo. Choose trust 'local' or 'distributed', or "
            "protect 'client'. A server that may see the records can train on them centrally."
        )
    if not size:
        raise DataError("clients is empty. Give the data of at least one client.")
    limits.at_most(f"the number of clients at {protect} level", size, MAX_SILOS if protect == "record" else MAX_CLIENTS)
    return model


def resolve_terms(settings: FederationSettings, size: int, silo_sizes: Sequence[int] = ()) -> TrustModel:
    """Check and complete `settings` for `size` clients, and calibrate the noise. No record is read.

    Args:
        settings: what the user asked for.
        size: the number of clients.
        silo_sizes: at record level, the number of units in each silo.
    """
    model = trust_model(settings.protect, settings.trust, size)
    if settings.traffic is not None and settings.traffic.megabytes is not None and not model.uses_traffic(settings):
        raise SettingError(
            "traffic chooses the rounds and the cohort's size for protect 'client' under trust 'distributed'. It needs "
            "an epsilon and one sum of the whole cohort, and one of the two to choose. Leave it out."
        )
    if model is CentralDP and settings.noise == "correlated":
        model = CentralDPInTurns
    return model.resolve(settings, size, silo_sizes)
