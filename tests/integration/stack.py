"""The services of docker-compose.yml, started from the file's own commands as processes on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from tests.runtime.processes import wait_until

ROOT = Path(__file__).parents[2]
KEY, SECRET = "test-key-id", "test/secret+word"
_PORTS = ("8080", "8333", "8786", "8787", "8790", "8888", "9333")
_GRPC_OFFSET = 10_000  # SeaweedFS also listens this far above each of its ports


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.tools/servers/bin'}{os.pathsep}{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: run scripts/install-servers")
    return found


def services():
    """As Compose itself reads the file."""
    command = [program("docker-compose"), "--profile", "job", "config", "--format", "json"]
    environment = {"PCA_S3_KEY": KEY, "PCA_S3_SECRET": SECRET}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]


def free_port(taken=[]):  # noqa: B006 - none is given out twice
    """Below the range that the kernel hands to outgoing connections, and apart from other test processes."""
    for port in range(12_000 + os.getpid() % 200 * 50, 22_700):
        try:
            with socket.socket() as first, socket.socket() as second:
                first.bind(("127.0.0.1", port))
                second.bind(("127.0.0.1", port + _GRPC_OFFSET))
        except OSError:
            continue
        if port not in taken:
            taken.append(port)
            return port
    raise AssertionError("no port is free")


def make_bucket(options):
    """Returns once it takes writes. SeaweedFS answers before it has a volume to keep them on.

    It then holds the second write back for 20 s. One that timed out would be sent again, and land twice.
    """
    fs = fsspec.filesystem("s3", **options, config_kwargs={"read_timeout": 120})

    def takes_writes():
        try:
            fs.makedirs("pca", exist_ok=True)
            for _ in range(2):
                fs.pipe_file("pca/ready", b"ready")
            fs.rm_file("pca/ready")
        except OSError:
            return False
        return True

    wait_until(takes_writes, pause=0.5)


class Stack:
    def __init__(self, folder):
        self.folder, self.services, self.running = folder, services(), []
        self.ports = {port: free_port() for port in _PORTS}

    def local(self, text):
        """Only hosts, ports and the data folder differ from the containers'."""
        text = re.sub(r"0\.0\.0\.0|(?<=//)(s3|scheduler)(?=:)", "127.0.0.1", text).replace("=/data", f"={self.folder}")
        return re.sub(rf"\b({'|'.join(_PORTS)})\b", lambda port: str(self.ports[port[0]]), text)

    def _options(self, name):
        environment = {key: self.local(value) for key, value in self.services[name]["environment"].items()}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"PATH": path, "HOME": str(self.folder), "TMPDIR": str(self.folder), "PYTHONPATH": str(ROOT)}
        return {"env": environment | own, "cwd": ROOT}

    def _command(self, name):
        entrypoint = [program("weed")] if name == "s3" else []
        return [*entrypoint, *map(self.local, self.services[name]["command"])]

    def run(self, name):
        done = subprocess.run(self._command(name), capture_output=True, text=True, **self._options(name))
        assert done.returncode == 0, done.stderr
        return done

    def start(self, name):
        """Returns once the service passes its own health check."""
        self.ports["8790"] = free_port()  # each container has its own
        log = self.folder / f"{name}-{len(self.running)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(self._command(name), stdout=file, stderr=file, **self._options(name))
        self.running.append(process)
        check = list(map(self.local, self.services[name]["healthcheck"]["test"][1:]))

        def is_healthy():
            assert process.poll() is None, log.read_text()
            return subprocess.run(check, capture_output=True, **self._options(name)).returncode == 0

        wait_until(is_healthy, pause=0.3)

    @property
    def storage_options(self):
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.local("http://s3:8333")}

    def close(self):
        for process in self.running:
            process.kill()
            process.wait()
        for port in self.ports.values():
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket_file.unlink()
