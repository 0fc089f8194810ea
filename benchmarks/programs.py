"""Real programs under load, for the unwinder's benchmark and tests.

Each function builds what it needs in `folder`, and returns a command that runs until it is killed.
A server runs with its client, in network and PID namespaces of their own.
"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fleetprof.errors import FleetprofError
from tools import host
from tools.debian import unpacked_package
from tools.golang import build_go

SOURCES = host.CHECKOUT / "tests" / "workloads"
_NO_FRAME_POINTERS = ("-O2", "-fomit-frame-pointer")
_PYTHON = "/usr/bin/python3"

_NGINX_SETTINGS = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log /dev/null; keepalive_requests 1000000000; gzip on; gzip_types *;
    {temporary_paths}
    server {{ listen 127.0.0.1:80; root {folder}; }}
}}
"""
_HTTP_CLIENT = """
import socket, threading, time
while (server := socket.socket()).connect_ex(("127.0.0.1", 80)):
    time.sleep(0.1)
def read():
    while server.recv(1 << 20):
        time.sleep(0.001)
threading.Thread(target=read, daemon=True).start()
request = b"GET /nginx.conf HTTP/1.1\\r\\nHost: here\\r\\n%b\\r\\n"
while True:
    server.sendall((request % b"" * 4 + request % b"Accept-Encoding: gzip\\r\\n") * 20)
"""
_PYTHON_WORK = """
import decimal, json, re, zlib
while True:
    text = json.dumps([{"item": i, "price": str(decimal.Decimal(i) / 7)} for i in range(2000)])
    sorted(json.loads(text), key=lambda each: each["price"])
    re.findall(r"[1-4]+", text), zlib.crc32(text.encode())
"""
_NODE_WORK = """
const fibonacci = n => n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
const turn = () => {
  const items = Array.from({length: 2000}, (_, i) => ({item: i, price: String(i / 7)}));
  JSON.parse(JSON.stringify(items)).sort((a, b) => a.price.localeCompare(b.price));
  fibonacci(26);
  setImmediate(turn);
};
turn();
"""


class Program(NamedTuple):
    argv: list[str]
    process: str
    """The name of the process that is of interest."""


def compile_c(source: str, output: Path, *flags: str, compiler: str = "gcc") -> str:
    host.run([compiler, *_NO_FRAME_POINTERS, "-pthread", *flags, "-o", output, SOURCES / source])
    return str(output)


def qsort(folder: Path) -> Program:
    return Program([compile_c("frameless.c", folder / "qsort"), "sort"], "qsort")


def redis(folder: Path, pipelined: int = 64) -> Program:
    """Debian's redis-server is a link to this program, in a package that starts no service."""
    if not (program := host.find_program("redis-check-rdb")):
        raise FleetprofError("redis-tools is not installed")
    (folder / "redis-server").symlink_to(program)
    server = [f"{folder}/redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", str(folder)]
    commands = "set,get,incr,sadd,zadd,hset"
    load = f"redis-benchmark -q -l -P {pipelined} -c 4 -n 20000 -r 1000 -t {commands}"
    return Program(
        _served(server, ["sh", "-c", f"until redis-cli ping; do sleep 0.1; done; exec {load}"]),
        "redis-server",
    )


def nginx(folder: Path) -> Program:
    program = host.find_program("nginx") or f"{unpacked_package('nginx')}/usr/sbin/nginx"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(_NGINX_SETTINGS.format(folder=folder, temporary_paths=paths))
    server = [program, "-e", "stderr", "-c", f"{folder}/nginx.conf"]
    return Program(_served(server, [_PYTHON, "-c", _HTTP_CLIENT]), "nginx")


def python(_folder: Path) -> Program:
    return Program([_PYTHON, "-c", _PYTHON_WORK], "python3")


def go(folder: Path) -> Program:
    program = build_go(SOURCES / "gopher.go", folder / "gopher", ["-ldflags=-s -w"])
    return Program([str(program)], program.name)


def cpp(folder: Path) -> Program:
    return Program([compile_c("containers.cpp", folder / "cpp", compiler="g++")], "cpp")


def rust(folder: Path) -> Program:
    host.run(["rustc", "-O", "-o", folder / "rust", SOURCES / "collections.rs"], timeout_s=600)
    return Program([str(folder / "rust")], "rust")


def node(_folder: Path) -> Program:
    return Program(["node", "-e", _NODE_WORK], "node")


def java(folder: Path) -> Program:
    host.run(["javac", "-J-XX:TieredStopAtLevel=1", "-d", folder, SOURCES / "Sorter.java"])
    flags = ["-XX:+PreserveFramePointer", "-XX:-UsePerfData", "-Xmx64m"]
    return Program(["java", *flags, "-cp", str(folder), "Sorter"], "java")


PROGRAMS: dict[str, Callable[[Path], Program]] = {
    each.__name__: each for each in (qsort, redis, nginx, python, go, cpp, rust, node, java)
}


def _served(server: list[str], client: list[str]) -> list[str]:
    script = (
        f"exec >/dev/null 2>&1; ip link set lo up; {shlex.join(client)} & exec {shlex.join(server)}"
    )
    return ["unshare", "--net", "--pid", "--fork", "--kill-child", "sh", "-c", script]
