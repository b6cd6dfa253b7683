"""Hosts on a private network: namespaces joined by a bridge, with no way out."""

import contextlib
import ctypes
import os
import shutil
import subprocess

import pytest

_HOLD = ["sh", "-c", "echo; exec cat"]  # Lives until its input is closed.


def require_namespaces():
    probe = ["unshare", "--net", "--map-root-user", "ip", "link", "set", "lo", "up"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")


def _enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _ip(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        require_namespaces()
        self._hosts = {}
        self._switch = _enter(self._hold(["unshare", "--net", "--map-root-user"]))
        _ip(self._switch, "link add switch type bridge", "link set switch up")

    def add_host(self):
        """Its address, and the words that run a command on it."""
        number = len(self._hosts) + 1
        pid, port, ip = (
            self._hold([*self._switch, "unshare", "--net"]),
            f"port{number}",
            f"192.0.2.{number}",
        )
        _ip(
            self._switch,
            f"link add {port} type veth peer name eth0 netns {pid}",
            f"link set {port} master switch up",
        )
        _ip(_enter(pid), "link set lo up", f"address add {ip}/24 dev eth0", "link set eth0 up")
        self._hosts[ip] = pid
        return ip, _enter(pid)

    def plug(self, ip, *, connected):
        _ip(self._switch, f"link set port{ip.split('.')[-1]} {'up' if connected else 'down'}")

    def route(self, source, destination, *, connected):
        """Cut, it loses the packets of that one direction, and nobody is told."""
        nowhere = f"replace {destination} lladdr 02:00:00:00:00:00 nud permanent"
        change = f"del {destination}" if connected else nowhere
        _ip(_enter(self._hosts[source]), f"neighbour {change} dev eth0")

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
