"""A stock Dask cluster across network namespaces: a slow link, and then cut ones.

Workers a, b and c, and the scheduler with this client, each get a namespace, and each pair a link
of its own. That between a and c goes through this process, which delays its packets. The tasks'
data starts on a. The default `cluster_timeout` is used.

It needs Linux, root and iproute2, and removes the namespaces that it makes.
"""

import ctypes
import fcntl
import itertools
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import startile

HOSTS = {"hub": "10.9.0.1", "a": "10.9.0.2", "b": "10.9.0.3", "c": "10.9.0.4"}
SCHEDULER = f"tcp://{HOSTS['hub']}:8786"
TUNSETIFF, IFF_TUN_NO_PI, CLONE_NEWNET = 0x400454CA, 0x1001, 0x40000000

delay_seconds = 0.0


def space(host: str) -> str:
    return f"startile-{os.getpid()}-{host}"


def ip(host: str, command: str) -> None:
    subprocess.run(["ip", "-n", space(host), *command.split()], check=True)


def enter(host: str) -> None:
    """For this thread, and those that it starts."""
    with open(f"/run/netns/{space(host)}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")


def tunnel(host: str, name: str) -> int:
    def make() -> int:
        enter(host)
        end = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TUN_NO_PI))
        return end

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


def relay(source: int, target: int) -> None:
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        while packet := os.read(source, 1 << 16):
            packets.put((time.monotonic() + delay_seconds, packet))

    def send() -> None:
        while True:
            due, packet = packets.get()
            time.sleep(max(0.0, due - time.monotonic()))
            os.write(target, packet)

    for half in (receive, send):
        threading.Thread(target=half, daemon=True).start()


def build(undo: ExitStack) -> None:
    for host, address in HOSTS.items():
        subprocess.run(["ip", "netns", "add", space(host)], check=True)
        undo.callback(subprocess.run, ["ip", "netns", "delete", space(host)])
        ip(host, "link set lo up")
        ip(host, f"address add {address}/32 dev lo")
    for one, other in itertools.combinations(HOSTS, 2):
        if is_slow := (one, other) == ("a", "c"):
            ends = tunnel("a", "to-c"), tunnel("c", "to-a")
        else:
            ip(one, f"link add to-{other} type veth peer name to-{one} netns {space(other)}")
        for here, there in ((one, other), (other, one)):
            ip(here, f"link set to-{there} mtu 65000 up")
            ip(here, f"route add {HOSTS[there]} dev to-{there} src {HOSTS[here]}")
        for pair in itertools.permutations(ends) if is_slow else ():
            relay(*pair)
    for host, address in HOSTS.items():
        worker = ["worker", SCHEDULER, "--name", host, "--nthreads", "1"]
        command = ["ip", "netns", "exec", space(host), Path(sys.executable).with_name("dask")]
        command += [*(["scheduler"] if host == "hub" else worker), "--host", address]
        process = subprocess.Popen(
            [*command, "--no-dashboard"], stderr=subprocess.DEVNULL, process_group=0
        )
        undo.callback(process.wait)
        undo.callback(os.killpg, process.pid, signal.SIGKILL)


@startile.codelet(modes=("rw",), cost=lambda *_: 0.03)
def work(x: np.ndarray) -> None:
    time.sleep(0.03)
    x += 1


def run(title: str, policy: str = "dmdas", cut: tuple[str, str] | None = None) -> None:
    import dask.array as da

    with startile.Runtime(cluster=SCHEDULER, policy=policy, home=False) as rt:
        rt.client.wait_for_workers(3)
        while len(rt.devices) < 3:
            time.sleep(0.1)
        array = rt.client.persist(da.zeros((90, 1 << 17), chunks=(1, -1)), workers=["a"])
        handle, start = rt.register(array), time.perf_counter()
        if cut is not None:
            ip(cut[0], f"link set to-{cut[1]} down")
        for row in handle:
            rt.submit(work, row)
        rt.wait()
        seconds = time.perf_counter() - start
        assert (handle[:, :8].read() == 1).all()
        if cut is not None:
            ip(cut[0], f"link set to-{cut[1]} up")
            ip(cut[0], f"route add {HOSTS[cut[1]]} dev to-{cut[1]} src {HOSTS[cut[0]]}")
    counts = Counter(str(task.worker)[0] for task in rt.trace.tasks)
    lost = [f"{r.node}: {r.cause}" for r in rt.trace.recoveries if r.action == "lost"]
    cells = title, policy, *(counts[host] for host in "abc"), f"{seconds:.1f}", "; ".join(lost)
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    global delay_seconds
    with ExitStack() as undo:
        build(undo)
        enter("hub")
        print("| Links | Policy | Tasks on a | b | c | Seconds | Given up |\n" + "|---" * 7 + "|")
        run("all quick")
        delay_seconds = 0.2
        run("a to c delayed by 200 ms")
        run("a to c delayed by 200 ms", policy="random")
        delay_seconds = 0.0
        run("a to b cut", cut=("a", "b"))
        run("c cut from the scheduler", cut=("c", "hub"))


if __name__ == "__main__":
    main()
