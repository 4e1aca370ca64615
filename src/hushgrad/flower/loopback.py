"""A whole deployment on this machine: a SuperLink, and for each site `hushgrad join` with its SuperNode."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from hushgrad.aliases import JsonValue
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
_HOST = "127.0.0.1"
_LOG = "output.log"


class SiteFiles(NamedTuple):
    """One site's files: its training data, and its held-out data if that is in a file of its own."""

    data: Path
    test: Path | None = None


def check_site_count(sites: int) -> int:
    """Return `sites` if one machine can run so many, or raise a SettingError."""
    if not 2 <= sites <= _MAX_SITES:
        raise SettingError(f"One machine runs 2 to {_MAX_SITES} sites, not {sites}. `federate` simulates more.")
    return sites


class Loopback:
    """The coordinator and sites of the manifest's `draft`, with throw-away keys and ledgers in `scratch`.

    `site_files` has each site's files, in the draft's order. The draft's own paths start from `home`.

    Attributes:
        folder: The coordinator's folder.
        site_folders: Each site's folder.
        manifest: The completed manifest.
        manifest_file: Where it is written, beside copies of the task's files.
        site_options: More arguments for each site's `hushgrad join`, which the caller may add to.
    """

    def __init__(
        self, draft: Mapping[str, JsonValue], site_files: Sequence[SiteFiles], scratch: Path, home: Path
    ) -> None:
        sites = draft.get("sites")
        if not isinstance(sites, list) or len(sites) != len(site_files) or not all(isinstance(s, dict) for s in sites):
            raise SettingError("Give --data once for each of the draft's [[sites]], in their order.")
        self.folder = scratch / "coordinator"
        self.manifest_file = scratch / "shared" / "manifest.json"
        self.site_folders = [scratch / f"site-{number}" for number in range(check_site_count(len(sites)))]
        self._site_files = site_files
        self.site_options: list[str] = []
        write_certificate(self.folder, [_HOST])
        self._key_holder_folders = []
        training = draft.get("training")
        if isinstance(training, dict) and training.get("secure_sum") == "homomorphic":
            self._key_holder_folders = [scratch / "key-holder"]
            draft = {**draft, "key_holder": {"name": "key holder", "key": public_key(scratch / "key-holder")}}
        for folder in self._party_folders:
            shutil.copy(write_site_key(folder), self.folder / ADMITTED / f"{folder.name}.pub")
        sites = [{**site, "key": public_key(folder)} for site, folder in zip(sites, self.site_folders, strict=True)]
        self.manifest = Manifest.create({**draft, "coordinator": public_key(self.folder), "sites": sites}, home)
        self.manifest.write(self.manifest_file)
        for name in self.manifest["code"]["files"]:
            copy = self.manifest_file.parent / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(home / name, copy)

    @classmethod
    def from_draft(cls, path: Path, data: Sequence[Path], tests: Sequence[Path], scratch: Path) -> Self:
        """Return the parties of the draft in `path`. `data` and `tests`, which may be empty, have a file a site."""
        site_files = [SiteFiles(train, test) for train, test in zip_longest(data, tests)]
        return cls(read_draft(path), site_files, scratch, path.parent)

    @property
    def _party_folders(self) -> list[Path]:
        return [*self.site_folders, *self._key_holder_folders]

    def start_site(self, number: int, *route: object) -> subprocess.Popen[bytes]:
        """Start a site's `hushgrad join`, and return the process. `route` has the options by which it is reached."""
        folder = self.site_folders[number]
        files = self._site_files[number]
        arguments: list[object] = ["join", self.manifest_file, files.data]
        if files.test:
            arguments += ["--test", files.test]
        # The policy accepts the manifest, whose author is the only party here.
        arguments += [f"--{name}={2 * value}" for name, value in self.manifest.budget._asdict().items()]
        return self._start(folder, *arguments, "--allow-central", *self.site_options, *route)

    def _start(self, folder: Path, *words: object) -> subprocess.Popen[bytes]:
        arguments = [*words, "--folder", folder, "--approve", self.manifest.digest, "--supervised"]
        threads = max(1, (os.cpu_count() or 1) // len(self.site_folders))
        environment = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            "no_proxy": "*",
            "TMPDIR": str(folder.parent),
        }
        return processes.start("hushgrad", arguments, folder / _LOG, environment)

    @contextmanager
    def running(self) -> Iterator[SuperLink]:
        """Start the sites, and yield the coordinator's transport once all have connected. They end with the block."""
        sites: list[subprocess.Popen[bytes]] = []
        with SuperLink(Address(_HOST, 0), self.folder) as link:
            route = ("--coordinator", link.address, "--certificate", self.folder / CERTIFICATE)
            try:
                for number in range(len(self.site_folders)):
                    sites.append(self.start_site(number, *route))
                for folder in self._key_holder_folders:
                    sites.append(self._start(folder, "hold-key", self.manifest_file, *route))
                while len(link.nodes()) < len(sites):
                    time.sleep(0.1)
                    self._check_alive(sites)
                yield link
            finally:
                processes.stop(*sites)

    def train(self, out: Path, **options: Any) -> Result:
        """Train into the run folder `out`, and return the result. `options` are passed to the `Coordinator`.

        Nobody would restart a site here, so none is waited for long.
        """
        with self.running() as link:
            return Coordinator(self.manifest, link, out, folder=self.folder, wait=_WAIT_SECONDS, **options).run()

    def _check_alive(self, sites: Sequence[subprocess.Popen[bytes]]) -> None:
        for process, folder, listed in zip(sites, self._party_folders, self.manifest.parties, strict=True):
            if process.poll() is not None:
                reason = (folder / _LOG).read_text(errors="replace").strip().rpartition("Error: ")[2]
                raise DataError(f"The site {listed.name!r} did not start. {reason}")
