"""A loopback deployment behind Flower's own commands, set up as docs/deployment.md describes."""

import os
import signal
import socket
import subprocess
import sysconfig
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from hushgrad.flower import processes

APP = Path(__file__).parents[2] / "examples" / "flower_app"
HOST = "127.0.0.1"
POLL_SECONDS = 0.05


class StockFederation:
    """Runs `flower-superlink`, and for each site of the `Loopback` `parties` a `flower-supernode` and `hushgrad join`.

    Flower's home and the commands' logs are in `folder`. Waiting raises once `timeout` seconds have passed in all, or
    if a server ends. Every process ends with the `with` block. Call `isolate_flower()` first.
    """

    def __init__(self, parties, folder, timeout=3600):
        self.sites = []
        self._parties = parties
        self._folder = folder
        self._deadline = time.monotonic() + timeout
        self._servers = []
        self._stack = ExitStack()
        self._environment = {
            **os.environ,
            "FLWR_HOME": str(folder),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "no_proxy": HOST,
            "PYTHONUNBUFFERED": "1",
        }

    def __enter__(self):
        try:
            self._start_federation()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, out):
        """Train into `out` with `flwr run`, and yield each line of its output as it comes."""
        config = f'manifest="{self._parties.manifest_file}" folder="{self._parties.folder}" out="{out}" force=true'
        command = self._start("run", "flwr", "run", APP, "hub", "--stream", "--run-config", config)
        with (self._folder / "run.log").open() as log:
            while command.poll() is None:
                self._pause()
                yield from log
            yield from log

    def _start_federation(self):
        certificate = self._parties.folder / "tls.crt"
        port = free_port()
        self._folder.mkdir()
        (self._folder / "config.toml").write_text(
            f'[superlink.hub]\naddress = "{HOST}:{port}"\nroot-certificates = "{certificate}"\n'
        )
        for number, site in enumerate(self._parties.site_folders):
            self.sites.append(self._parties.start_site(number, "--socket", site / "site"))
            self._stack.callback(processes.stop, self.sites[-1])
        superlink = self._start(
            "superlink",
            "flower-superlink",
            f"--host={HOST}",
            f"--port={port}",
            "--enable-supernode-auth",
            f"--ssl-certfile={certificate}",
            f"--ssl-ca-certfile={certificate}",
            f"--ssl-keyfile={self._parties.folder / 'tls.key'}",
        )
        self._servers.append(superlink)
        while not is_listening(port):
            self._pause()
        for site in self._parties.site_folders:
            registration = self._start("register", "flwr", "supernode", "register", site / "node.pub", "hub")
            while registration.poll() is None:
                self._pause()
            supernode = self._start(
                site.name,
                "flower-supernode",
                f"--superlink={HOST}:{port}",
                f"--root-certificates={certificate}",
                f"--auth-supernode-private-key={site / 'node.key'}",
                f"--host={HOST}",
                f"--port={free_port()}",
                f'--node-config=hushgrad-socket="{site / "site"}"',
            )
            self._servers.append(supernode)

    def _start(self, log_name, *command):
        with (self._folder / f"{log_name}.log").open("a") as log:
            process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log, start_new_session=True)
        self._stack.callback(kill_group, process)
        return process

    def _pause(self):
        if time.monotonic() > self._deadline or any(server.poll() is not None for server in self._servers):
            logs = "\n".join(f"{log.name}:\n{log.read_text()}" for log in sorted(self._folder.glob("*.log")))
            raise RuntimeError(f"One of Flower's servers ended, or the time ran out.\n{logs}")
        time.sleep(POLL_SECONDS)


def kill_group(process):
    """End a command that is still running, with the executor and the apps that it has started."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port)):
        return True
    return False
