"""Programs whose stack is a chain of distinct functions, which no reader can know from the last."""

from pathlib import Path

from tools.shops.builds import Build

_SPIN = "x = (x * 31 + 7) % 1000003"
# A file's name, what comes first, one link, and the rest. The last function runs for a millisecond
# or so, which lets all of them get hot.
_TEMPLATES = {
    "java": (
        "Chain.java",
        "public class Chain { static volatile long sink;",
        "static long f{0}() {{ return f{1}() + 1; }}",
        "static long LAST() { long x = sink; for (long i = 0; i < 50000; i++) SPIN; return x; }"
        'public static void main(String[] a) { System.out.println("ready");'
        "for (;;) sink = f0(); } }",
    ),
    "node": (
        "chain.js",
        "let sink = 0;",
        "function f{0}() {{ return f{1}() + 1; }}",
        "function LAST() { let x = sink; for (let i = 0; i < 50000; i++) SPIN; return x; }"
        'require("fs").writeSync(1, "ready\\n"); for (;;) sink = f0();',
    ),
    "ruby": (
        "chain.rb",
        '$stdout.syswrite("ready\\n")',
        "def f{0} = f{1} + 1",
        "def LAST; x = i = 0; SPIN while (i += 1) < 50000; x; end; f0() while true",
    ),
    "php": (
        "chain.php",
        '<?php echo "ready\\n";',
        "function f{0}() {{ return f{1}() + 1; }}",
        "function LAST() { $x = 0; for ($i = 0; $i < 50000; $i++) SPIN; return $x; }for (;;) f0();",
    ),
}


def chain_command(build: Build, folder: Path, depth: int) -> list[str]:
    name, first, link, rest = _TEMPLATES[build.language]
    spin = _SPIN.replace("x", "$x") if build.language == "php" else _SPIN
    links = [link.format(at, at + 1) for at in range(depth)]
    last = rest.replace("LAST", f"f{depth}").replace("SPIN", spin)
    (folder / name).write_text("\n".join([first, *links, last]))
    return [str(build.program), *build.flags, str(folder / name)]
