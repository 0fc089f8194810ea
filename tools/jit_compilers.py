"""Real builds of Erlang and .NET, for the tests of perf maps.

`SYSTEM` is the distribution's Erlang, which CI tests. The others come from conda-forge.
"""

import json
from functools import partial
from pathlib import Path

from tools import conda, debian, host
from tools.languages import SYSTEM

ERLANG_VERSIONS = (SYSTEM, "28")
DOTNET_VERSIONS = ("8", "10")


def erlang_command(version: str = SYSTEM) -> list[str]:
    """What `erl` runs. The distribution's is only unpacked, and its script would look in /usr."""
    if version == SYSTEM:
        root = debian.unpacked_package("erlang-base") / "usr/lib/erlang"
    else:
        install = partial(conda.install, [f"erlang={version}"])
        root = host.cached(f"erlang-{version}-conda", install) / "lib/erlang"
    (programs,) = root.glob("erts-*/bin")
    settings = [f"ROOTDIR={root}", f"BINDIR={programs}", "EMU=beam", "PROGNAME=erl"]
    return ["env", *settings, str(programs / "erlexec"), "-noshell"]


def dotnet_command(version: str) -> list[str]:
    return ["env", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1", str(_dotnet_root(version) / "dotnet")]


def compile_csharp(version: str, source: Path, program: Path) -> None:
    """With the compiler alone, since `dotnet build` wants a project and a package feed."""
    root = _dotnet_root(version)
    (compiler,) = root.glob("sdk/*/Roslyn/bincore/csc.dll")
    libraries = [
        f"-r:{each}" for each in root.glob("packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll")
    ]
    options = ["-nologo", "-optimize", f"-out:{program}", *libraries]
    host.run([*dotnet_command(version), compiler, *options, source])
    framework = {"name": "Microsoft.NETCore.App", "version": f"{version}.0.0"}
    settings = json.dumps({"runtimeOptions": {"framework": framework}})
    program.with_suffix(".runtimeconfig.json").write_text(settings)


def _dotnet_root(version: str) -> Path:
    install = partial(conda.install, [f"dotnet-sdk={version}"])
    return host.cached(f"dotnet-sdk-{version}-conda", install) / "lib/dotnet"
