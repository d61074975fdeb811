"""Cutting the network between a cluster's nodes, inside a network namespace of our own."""

import os
import subprocess
import sys
from contextlib import contextmanager

_is_isolated = False


def run_isolated(*args):
    """Run Python in a new network namespace, which goes with its last process."""
    env = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin"}  # where Debian keeps nft
    return subprocess.call(["unshare", "--net", "--map-root-user", sys.executable, *args], env=env)


def enter_namespace():
    """Bring loopback up. Only a new namespace has it down, so the host's is never taken for one."""
    global _is_isolated
    if subprocess.check_output(["ip", "link", "show", "up"]).strip():
        raise RuntimeError("this network is in use, so it is not ours to partition")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _is_isolated = True


@contextmanager
def cut_off(node, others):
    """Drop every packet between a node and these others. Clients still reach them all."""
    if not _is_isolated:
        raise RuntimeError("a partition needs a network namespace of its own")
    rules = [rule for other in others for rule in (*_drops(node, other), *_drops(other, node))]
    chain = "\n".join(["type filter hook input priority 0", *rules])
    _nft(f"table ip soak {{\nchain cut {{\n{chain}\n}}\n}}")
    try:
        yield
    finally:
        _nft("delete table ip soak")


def _drops(node, peer):
    """Rules against what `node` sends to `peer`, on their connection and on any that it dials.

    All share one host, so from now on the node dials from a loopback address of its own.
    """
    address = "127.1.{}.{}".format(*divmod(node.port, 256))
    node.eval(
        f'{{ok, Address}} = inet:parse_address("{address}"),'
        "application:set_env(kernel, inet_dist_connect_options, [{ip, Address}])"
    )
    listener = peer.eval("element(2, application:get_env(kernel, inet_dist_listen_min))")
    yield f"ip saddr {address} tcp dport {listener} drop"
    for near, far in node.eval(
        "[[Near, Far] || {Name, Socket} <- erlang:system_info(dist_ctrl),"
        f"Name == '{peer.name}', {{ok, Near}} <- [inet:port(Socket)],"
        "{ok, {_, Far}} <- [inet:peername(Socket)]]"
    ):
        yield f"tcp sport {near} tcp dport {far} drop"


def _nft(script):
    subprocess.run(["nft", "-f", "-"], input=script + "\n", text=True, check=True)
