"""Each method across hosts, at round trips of 0, 20 and 100 ms.

Usage, as root on Linux: python -m benchmarks.hosts FOLDER [--round-trips 0 20 100]

Needs iproute2, vde-switch and vde-wirefilter. The driver, the scheduler and two workers each get
a network namespace, joined by a bridge in a fifth, with no route out. Two million rows of
Parquet are written to FOLDER, which all of them read.
"""

from __future__ import annotations

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from distributed import Client

from benchmarks import clusters, harness
from parerm import GLM, AveragingWarning, read
from parerm._estimators.parameters import METHODS

# Addresses reserved for documentation, which exist only inside the namespaces.
HOSTS = {"scheduler": "192.0.2.1", "a": "192.0.2.2", "b": "192.0.2.3", "driver": "192.0.2.4"}
PORT = 8786
N_FILES = 2


class Network:
    """The namespaces and their processes, which last as long as the stack."""

    def __init__(self, stack: ExitStack, round_trip: float) -> None:
        self._stack = stack
        self._sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for host in ("switch", *HOSTS):
            subprocess.run(["ip", "netns", "add", _namespace(host)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", _namespace(host)], check=True)
            _ip(host, "link set lo up")
        _ip("switch", "link add core up type bridge")
        for number, (host, address) in enumerate(HOSTS.items()):
            _ip("switch", f"link add link{number} up type veth peer eth0 netns {_namespace(host)}")
            _ip(host, f"address add {address}/24 dev eth0")
            _ip(host, "link set eth0 up")
            if round_trip:
                # There and back, a packet crosses each of two links twice.
                self._delay(number, round_trip / 4)
            else:
                _ip("switch", f"link set link{number} master core")

    def _delay(self, number: int, milliseconds: float) -> None:
        """Pass a link through wirefilter, which unlike netem needs nothing of the kernel."""
        near, far, edge = f"near{number}", f"far{number}", f"edge{number}"
        _ip("switch", f"link add {edge} up type bridge")
        _ip("switch", f"link set link{number} master {edge}")
        for tap, bridge in ((near, edge), (far, "core")):
            _ip("switch", f"tuntap add {tap} mode tap")
            _ip("switch", f"link set {tap} up master {bridge}")
        hub = self._sockets / near
        self.start("switch", "vde_switch", "--hub", "--tap", near, "--sock", str(hub))
        _wait_until((hub / "ctl").exists)
        self.start("switch", "wirefilter", "-v", f"{hub}:tap://{far}", "-d", f"{milliseconds:g}")

    def start(self, host: str, *command: str) -> None:
        process = subprocess.Popen(
            _on(host, *command),
            stdin=subprocess.PIPE,  # the VDE programs stop at the end of their input
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(os.killpg, process.pid, signal.SIGKILL)


def _namespace(host: str) -> str:
    return f"parerm-{os.getpid()}-{host}"


def _ip(host: str, command: str) -> None:
    subprocess.run(["ip", "-n", _namespace(host), *command.split()], check=True)


def _on(host: str, *command: str) -> list[str]:
    return ["ip", "netns", "exec", _namespace(host), *command]


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("vde_switch did not start")
        time.sleep(0.05)


def run_cluster(folder: Path, round_trip: float) -> None:
    dask, quiet = (sys.executable, "-m", "dask"), "--no-dashboard --dashboard-address 127.0.0.1:0"
    with ExitStack() as stack:
        network = Network(stack, round_trip)
        flags = f"--host {HOSTS['scheduler']} --port {PORT} {quiet}"
        network.start("scheduler", *dask, "scheduler", *flags.split())
        for host in ("a", "b"):
            flags = f"tcp://{HOSTS['scheduler']}:{PORT} --host {HOSTS[host]} --nthreads 1 {quiet}"
            network.start(host, *dask, "worker", "--memory-limit", "4GB", *flags.split())
        driver = (sys.executable, "-m", "benchmarks.hosts", str(folder), "--as-driver")
        subprocess.run(_on("driver", *driver), check=True)


def drive(folder: Path) -> None:
    warnings.simplefilter("ignore", AveragingWarning)
    files = read(clusters.write_files(folder, N_FILES))
    with Client(f"tcp://{HOSTS['scheduler']}:{PORT}") as client:
        client.wait_for_workers(2, timeout=60)
        round_trip = min(_handshake_seconds() for _ in range(5))
        GLM("binomial", cache=False).fit(files, "y")  # so that the workers' imports are not timed
        for method, cache in [("refine", False), *((method, True) for method in METHODS)]:
            report = GLM("binomial", method=method, cache=cache).fit(files, "y").report_
            print(
                f"| {1000 * round_trip:.1f} | {method} | {cache} | {report.seconds:.2f} "
                f"| {report.rounds} | {report.data_reads} | {report.distance:.1g} |",
                flush=True,
            )


def _handshake_seconds() -> float:
    started = time.perf_counter()
    with socket.create_connection((HOSTS["scheduler"], PORT)):
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--round-trips", type=float, nargs="+", default=[0, 20, 100], metavar="MS")
    parser.add_argument("--as-driver", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_driver:
        drive(arguments.folder)
        return
    clusters.write_files(arguments.folder, N_FILES)
    print(harness.describe_machine("distributed"))
    print("\n| Measured round trip, ms | Method | Cached | Seconds | Rounds | Reads | Distance |")
    print("| --- " * 7 + "|", flush=True)
    for round_trip in arguments.round_trips:
        run_cluster(arguments.folder, round_trip)


if __name__ == "__main__":
    main()
