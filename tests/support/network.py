"""Hosts on a private network: namespaces joined by a bridge, with no way out."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

_HOLD = ["sh", "-c", "echo; exec cat"]  # Lives until its input is closed.


def can_make_namespaces():
    probe = ["unshare", "--net", "--map-root-user", "ip", "link", "set", "lo", "up"]
    if not shutil.which("unshare"):
        return False
    return subprocess.run(probe, capture_output=True).returncode == 0


def require_namespaces():
    if not can_make_namespaces():
        pytest.skip("this user cannot make a network namespace")


def _enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _ip(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _port(ip):
    return f"port{ip.split('.')[-1]}"


class Network(contextlib.ExitStack):
    def __init__(self, interface="eth0"):
        """`interface` is what each host calls its link."""
        super().__init__()
        require_namespaces()
        self._interface = interface
        self._hosts = {}
        self._switch = _enter(self._hold(["unshare", "--net", "--map-root-user"]))
        _ip(self._switch, "link add switch type bridge", "link set switch up")

    def add_host(self):
        """Its address, and the words that run a command on it."""
        ip = f"192.0.2.{len(self._hosts) + 1}"
        pid, port = self._hold([*self._switch, "unshare", "--net"]), _port(ip)
        _ip(
            self._switch,
            f"link add {port} type veth peer name {self._interface} netns {pid}",
            f"link set {port} master switch up",
        )
        _ip(
            _enter(pid),
            "link set lo up",
            f"address add {ip}/24 dev {self._interface}",
            f"link set {self._interface} up",
        )
        self._hosts[ip] = pid
        return ip, _enter(pid)

    def plug(self, ip, *, connected):
        _ip(self._switch, f"link set {_port(ip)} {'up' if connected else 'down'}")

    def limit(self, ip, rate):
        """Holds that host's link to a rate such as "8mbit", each way. It can be called again."""
        tc = shutil.which("tc") or "/sbin/tc"  # Debian leaves it off an ordinary user's PATH.
        bucket = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "20ms"]
        ends = (_enter(self._hosts[ip]), self._interface), (self._switch, _port(ip))
        for prefix, device in ends:
            subprocess.run([*prefix, tc, "qdisc", "replace", "dev", device, *bucket], check=True)

    def traffic(self, ip):
        """The bytes that its interface has sent, and received."""
        table = Path(f"/proc/{self._hosts[ip]}/net/dev").read_text()
        counters = table.split(f"{self._interface}:")[1].split()
        return int(counters[8]), int(counters[0])

    def route(self, source, destination, *, connected):
        """Cut, it loses the packets of that one direction, and nobody is told."""
        nowhere = f"replace {destination} lladdr 02:00:00:00:00:00 nud permanent"
        change = f"del {destination}" if connected else nowhere
        _ip(_enter(self._hosts[source]), f"neighbour {change} dev {self._interface}")

    def move_to(self, ip):
        """Puts this process on that host for good. It must have no other threads."""
        setns = ctypes.CDLL(None, use_errno=True).setns
        with open(f"/proc/{self._hosts[ip]}/ns/net") as namespace:
            if setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _hold(self, prefix):
        process = self.enter_context(
            subprocess.Popen([*prefix, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert process.stdout.readline()
        return process.pid
