"""Reports of the frames of Java, JavaScript, Ruby and PHP, and of profiles that lack them."""

import json

import pytest
from click.testing import CliRunner

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, Profile
from fleetprof.profiles.pprof import read_profile, write_profile
from fleetprof.verdict.quality import in_flags
from fleetprof_cli.commands.report import command
from fleetprof_client.reporters.flaws import OF_FETCH, OF_PROFILE, flaws_of
from fleetprof_client.reporters.totals import Totals
from tests.support.profiles import MAIN, PRICE, UNNAMED, VFS_READ, blocked, interval, stack

ANON = Frame("[anon]+0x7f00", FrameKind.JIT, "[anon]", offset=0x7F00)
STRIPPED = Frame("shop+0x1200", binary="/usr/bin/shop", offset=0x1200)
ENTRY = [Frame(f"f{number}", binary="/usr/bin/node") for number in range(9)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(counts, *flags, base=None):
    for name, own in (("p", counts), ("base", base or {})):
        write_profile(Profile(name, "worker-1", [interval(0, own)]), name)
    arguments = ["p", *flags, *(("--diff", "base") if base else ())]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def js(file, name="handle", line=3):
    return Frame(name, FrameKind("javascript"), file=file, line=line)


def changes(counts, base):
    rows = json.loads(report(counts, "--json", base=base).stdout)["functions"]
    return {(row["name"], row["file"]): (row["baseSelfShare"], row["selfShare"]) for row in rows}


def last_columns(table):
    return [line.split()[4:] for line in table.partition("BINARY\n")[2].splitlines()]


NAMESAKES = {stack(js("/app/cart/index.js")): 3, stack(js("/app/tax/index.js")): 1}


def test_functions_of_one_name_stay_apart_in_every_format():
    files = ["cart/index.js", "tax/index.js"]
    assert last_columns(report(NAMESAKES).stdout) == [["handle", file] for file in files]
    by_line = last_columns(report(NAMESAKES, "--lines").stdout)
    assert by_line == [["handle", "(index.js:3)", file] for file in files]
    folded = "shop;handle (cart/index.js) 3\nshop;handle (tax/index.js) 1\n"
    assert report(NAMESAKES, "--format=folded").stdout == folded
    compared = report(NAMESAKES, "--format=folded", base=NAMESAKES).stdout
    assert compared == folded.replace(" 3", " 3 3").replace(" 1", " 1 1")
    frames = json.loads(report(NAMESAKES, "--format=speedscope").stdout)["shared"]["frames"]
    assert [each["file"] for each in frames[1:]] == [f"/app/{file}" for file in files]
    assert all(file in report(NAMESAKES, "--format=svg").stdout for file in files)


def test_each_kind_file_and_line_comes_back_from_pprof():
    kinds = map(FrameKind, ("java", "javascript", "ruby", "php"))
    frames = [Frame("Cart.total", kind, file=f"/app/cart.{kind}", line=7) for kind in kinds]
    counts = {stack(*frames, Frame("[java]", FrameKind("java"), "[java]"), MAIN): 5}
    report(counts, "-o", "again.pb.gz")
    assert read_profile("again.pb.gz").intervals[0].counts == counts


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("/app/releases/123", "/app/releases/124"),
        ("/var/www/shop-20260105/public", "/var/www/shop-20260106/public"),
        ("/gems/rack-3.0.8/lib", "/gems/rack-3.1.0/lib"),
        ("/nix/9f86d081-shop", "/nix/2c26b46b-shop"),
        ("/srv/blue", "/srv/green"),
        ("/srv/app/41", "/srv/app/42"),
        ("/app", "/opt/shop"),
    ],
)
def test_a_folder_that_changes_by_release_makes_nothing_new(before, after):
    def release(root, line, cart, tax):
        return {
            stack(js(f"{root}/cart/index.js", line=line)): cart,
            stack(js(f"{root}/tax/index.js", line=line)): tax,
            stack(js("/usr/share/log.js")): 4,
        }

    assert changes(release(after, 9, 1, 3), release(before, 3, 3, 1)) == {
        ("handle", "cart/index.js"): (3 / 8, 1 / 8),
        ("handle", "tax/index.js"): (1 / 8, 3 / 8),
        ("handle", "log.js"): (0.5, 0.5),
    }


@pytest.mark.parametrize("roots", [("/app", "/app"), ("/blue", "/green")])
@pytest.mark.parametrize("folders", [("api/v1", "api/v2"), ("errors/404", "errors/500")])
def test_a_file_that_goes_is_not_taken_for_a_namesake_that_comes(roots, folders):
    base, after = (
        {stack(js(f"{root}/{folder}/index.js")): 1, stack(js(f"{root}/{folder}/../a.js")): 1}
        for root, folder in zip(roots, folders, strict=True)
    )
    for counts, root, folder in zip((base, after), roots, folders, strict=True):
        counts[stack(js(f"{root}/{folder.partition('/')[0]}/main.js"))] = 2
    found = changes(after, base)
    gone, come = (("handle", f"{each.partition('/')[2]}/index.js") for each in folders)
    assert (found[gone], found[come]) == ((0.25, 0), (0, 0.25))
    assert found["handle", "main.js"] == (0.5, 0.5)


def test_a_file_with_a_name_of_its_own_may_move_but_not_to_another_package():
    base, after = (
        {
            stack(js(file)): 1
            for file in ("/app/log.js", own, f"/app/node_modules/{package}/util.js")
        }
        for own, package in (("/app/shop.js", "a"), ("/app/src/shop.js", "b"))
    )
    files = {file: shares for (_, file), shares in changes(after, base).items()}
    assert (files["shop.js"], files["a/util.js"]) == ((1 / 3, 1 / 3), (1 / 3, 0))


def test_two_releases_in_one_profile_share_their_rows():
    counts = {stack(js(f"/app/releases/{number}/a.js"), pid=number): 2 for number in (7, 8)}
    [row] = json.loads(report(counts, "--json").stdout)["functions"]
    assert (row["file"], row["self"]) == ("/app/releases/8/a.js", 4)


def test_an_earlier_releases_names_open_as_they_are_and_compare_with_todays():
    old = {
        stack(Frame(name, FrameKind.JIT, "[jit]")): 1
        for name in ("JS:*price /app/shop.js:12:15", "JS:~price /app/shop.js:12:15")
    }
    assert "JS:*price /app/shop.js:12:15  [jit]" in report(old).stdout
    assert changes({stack(js("/app/shop.js", "price")): 5}, old) == {("price", "shop.js"): (1, 1)}


def in_process(name, *frames):
    return {stack(*frames, process=name): 8, stack(PRICE, MAIN): 2}


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        (
            in_process("shop", STRIPPED, MAIN),
            ["80% of stacks lack names", "/bin/shop", "--symbols"],
        ),
        (in_process("shop", VFS_READ, STRIPPED, STRIPPED, MAIN), ["/usr/bin/shop"]),
        (in_process("shop", PRICE, INCOMPLETE), ["are incomplete", "/bin/shop", "--unwind Auto"]),
        (
            in_process("shop", PRICE, TRUNCATED),
            ["short, chiefly in the process shop", "sampling.stackDepth", "--depth"],
        ),
        (in_process("shop", *[PRICE] * 512, TRUNCATED), ["recursion"]),
        (in_process("java", ANON, INCOMPLETE), ["names and 80% are incomplete", "Java", "status"]),
        (in_process("api", MAIN, ANON, *ENTRY), ["Node.js code of the process api", "no flags"]),
        (in_process("beam.smp", ANON, INCOMPLETE), ["Erlang", "+JPperf map"]),
        (in_process("dotnet", ANON, MAIN), [".NET", "DOTNET_PerfMapEnabled=3"]),
        (in_process("luajit", ANON, MAIN), ["process luajit", "/tmp/perf-PID.map"]),
        (in_process("php-fpm8.2", STRIPPED), ["only the interpreter's", "PHP"]),
        (in_process("a", Frame("[kernel]", FrameKind.KERNEL, "[kernel]"), MAIN), ["kptr_restrict"]),
    ],
)
def test_a_profile_of_little_use_says_so_once_with_the_culprit_and_the_remedy(counts, words):
    [notice] = report(counts, "--format=folded").stderr.splitlines()
    assert [each for each in words if each not in notice] == []


@pytest.mark.parametrize(
    "counts",
    [
        {stack(STRIPPED, INCOMPLETE): 5, stack(PRICE, MAIN, UNNAMED): 5},
        in_process("node", js("/app/a.js"), *[STRIPPED] * 9),
    ],
    ids=["half", "a stripped runtime"],
)
def test_a_useful_profile_gets_no_notice(counts):
    assert report(counts).stderr == ""


def test_folded_stacks_come_back_with_what_has_no_name(tmp_path):
    counts = {stack(Frame("[java]", FrameKind("java"), "[java]")): 1, stack(STRIPPED, STRIPPED): 4}
    (tmp_path / "folded").write_text(report(counts, "--format=folded").stdout)
    again = CliRunner().invoke(command, ["folded", "--format=folded"])
    assert again.stdout == (tmp_path / "folded").read_text()
    assert "100% of stacks lack names, chiefly in shop." in again.stderr


def test_a_base_is_told_of_without_a_remedy():
    notice = report({stack(PRICE): 1}, base={stack(STRIPPED): 1}).stderr
    assert notice.endswith("in the base, 100% of stacks lack names, chiefly in /usr/bin/shop\n")


def told(made, controls):
    totals = Totals()
    totals.add(Profile("p", "worker-1", [made]))
    return " ".join(flaws_of(totals, controls))


def test_a_block_in_a_stripped_c_library_is_no_flaw():
    counts = {stack(UNNAMED, PRICE, MAIN, state="sleeping"): 10**9}
    assert told(blocked(0, counts), OF_FETCH) == ""


def test_a_large_profile_is_judged_by_its_weight_and_not_its_rows():
    counts = {stack(PRICE, pid=pid): 1 for pid in range(1, 20_001)} | {stack(STRIPPED): 60_000}
    assert told(interval(0, counts), OF_FETCH).startswith("75% of stacks lack names")


def test_a_remedy_names_only_what_the_command_can_change():
    cut, broken = (interval(0, {stack(PRICE, end): 1}) for end in (TRUNCATED, INCOMPLETE))
    assert "Raise sampling.stackDepth," in told(cut, OF_FETCH)
    assert "Raise --depth," in told(cut, OF_PROFILE)
    assert "sampling.unwind: Auto," in told(broken, OF_FETCH)
    assert "Auto" not in told(broken, OF_PROFILE)
    remedy = "Set sampling.unwind: Auto, or a shorter collection.interval."
    for_record = "Set --unwind Auto, or a shorter collection.interval (in a policy file)."
    assert in_flags(remedy, {"unwind": "--unwind"}) == for_record
