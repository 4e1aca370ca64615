"""A whole deployment on this machine: a SuperLink, and for each site `hushgrad join` with its SuperNode."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from hushgrad.deployment import Coordinator, Manifest, Result, public_key
from hushgrad.deployment.manifest import read_draft
from hushgrad.errors import DataError, SettingError
from hushgrad.flower import processes
from hushgrad.flower.addresses import Address
from hushgrad.flower.credentials import ADMITTED, CERTIFICATE, write_certificate, write_site_key
from hushgrad.flower.superlink import SuperLink

# Each site is two processes, one of them with torch.
_MAX_SITES = 32
_WAIT_SECONDS = 30
_HOST, _LOG = "127.0.0.1", "output.log"


class Holding(NamedTuple):
    data: Path
    test: Path | None = None


def check_site_count(sites: int) -> int:
    if not 2 <= sites <= _MAX_SITES:
        raise SettingError(f"One machine runs 2 to {_MAX_SITES} sites, not {sites}. `federate` simulates more.")
    return sites


class Loopback:
    """The parties of `draft`, with throw-away keys and ledgers in `scratch`. `home` is where the draft's files lie."""

    def __init__(self, draft: Mapping[str, Any], holdings: Sequence[Holding], scratch: Path, home: Path) -> None:
        sites = draft.get("sites")
        if not isinstance(sites, list) or len(sites) != len(holdings) or not all(isinstance(s, dict) for s in sites):
            raise SettingError("Give --data once for each of the draft's [[sites]], in their order.")
        self.folder, self.manifest_file = scratch / "coordinator", scratch / "shared" / "manifest.json"
        self.site_folders = [scratch / f"site-{number}" for number in range(check_site_count(len(sites)))]
        self._holdings = holdings
        self.site_options: list[str] = []
        """More arguments for each site's `hushgrad join`."""
        write_certificate(self.folder, [_HOST])
        for folder in self.site_folders:
            shutil.copy(write_site_key(folder), self.folder / ADMITTED / f"{folder.name}.pub")
        sites = [{**site, "key": public_key(folder)} for site, folder in zip(sites, self.site_folders, strict=True)]
        self.manifest = Manifest.create({**draft, "coordinator": public_key(self.folder), "sites": sites}, home)
        self.manifest.write(self.manifest_file)
        for name in self.manifest["code"]["files"]:
            (copy := self.manifest_file.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(home / name, copy)

    @classmethod
    def from_draft(cls, path: Path, data: Sequence[Path], tests: Sequence[Path], scratch: Path) -> Self:
        return cls(read_draft(path), list(starmap(Holding, zip_longest(data, tests))), scratch, path.parent)

    def start_site(self, number: int, *route: object) -> subprocess.Popen:
        """`route` holds the options by which the site is reached."""
        folder, (data, test) = self.site_folders[number], self._holdings[number]
        arguments = ["join", self.manifest_file, data, *(["--test", test] if test else []), "--folder", folder]
        # The policy accepts the manifest, whose author is the only party here.
        parts = [part for part in map(self.manifest.to_dict().get, ("training", "evaluation")) if part]
        arguments += [f"--{name}={2 * sum(part[name] for part in parts)}" for name in ("epsilon", "delta")]
        arguments += ["--approve", self.manifest.digest, "--allow-central", "--supervised", *self.site_options, *route]
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // len(self.site_folders))))
        settings = {"OMP_NUM_THREADS": threads, "no_proxy": "*", "TMPDIR": str(folder.parent)}
        return processes.start("hushgrad", arguments, folder / _LOG, settings)

    @contextmanager
    def running(self) -> Iterator[SuperLink]:
        """The coordinator's transport, once every site has connected. All processes end with the block."""
        sites: list[subprocess.Popen] = []
        with SuperLink(Address(_HOST, 0), self.folder) as link:
            route = "--coordinator", link.address, "--certificate", self.folder / CERTIFICATE
            try:
                sites.extend(self.start_site(number, *route) for number in range(len(self.site_folders)))
                while len(link.nodes()) < len(sites):
                    time.sleep(0.1)
                    self._check_alive(sites)
                yield link
            finally:
                processes.stop(*sites)

    def train(self, out: Path, **choices: Any) -> Result:
        """`choices` are a `Coordinator`'s. Nobody would restart a site here, so none is waited for long."""
        with self.running() as link:
            return Coordinator(self.manifest, link, out, folder=self.folder, wait=_WAIT_SECONDS, **choices).run()

    def _check_alive(self, sites: Sequence[subprocess.Popen]) -> None:
        for process, folder, listed in zip(sites, self.site_folders, self.manifest.sites, strict=True):
            if process.poll() is not None:
                said = (folder / _LOG).read_text(errors="replace").strip().rpartition("Error: ")[2]
                raise DataError(f"The site {listed.name!r} did not start. {said}")
