"""Whether Flower is there, and the settings that keep it from reaching out or writing to the user's home."""

import os
from importlib.util import find_spec

from hushgrad.errors import SettingError

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def require_flower() -> None:
    """Raise a SettingError that names the remedy, unless this machine can run a deployment."""
    if find_spec("flwr") is None:
        raise SettingError("Deployment needs Flower. In a clone of Hushgrad, run: pip install '.[flower]'")
    if os.name != "posix":
        raise SettingError("Deployment needs Linux or macOS. On Windows, use WSL.")


def isolate_flower() -> None:
    """Replace Flower's settings in this process and its children. Flower reads some of them as it is imported."""
    require_flower()
    for name in [name for name in os.environ if name.startswith("FLWR_")]:
        del os.environ[name]
    os.environ.update(_SWITCHES)
