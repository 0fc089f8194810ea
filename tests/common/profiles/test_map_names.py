"""The names are as real compilers write them, and each function's as its source has it."""

import random

import pytest

from fleetprof.profiles import map_names
from fleetprof.profiles.map_names import dotnet, erlang, frame_for, hotspot, v8
from fleetprof.profiles.model import FrameKind


@pytest.mark.parametrize(
    ("written", "name", "file"),
    [
        ("JS:*price /app/shop.js:12:15", "price", "/app/shop.js"),
        ("JS:~price /app/shop.js:13:15", "price", "/app/shop.js"),
        ("JS:+'price file:///app/shop.js:1:1", "price", "/app/shop.js"),
        ("LazyCompile:^price /app/shop.js:12", "price", "/app/shop.js"),
        ("InterpretedFunction:open /app/shop.js:12", "open", "/app/shop.js"),
        ("JS:^get total /my app/a b.js:1:2", "get total", "/my app/a b.js"),
        ("JS:~resolve node:path:1090:10", "resolve", "node:path"),
        ("JS:*early :1:16", "early", ""),
        ("JS:* /app/shop.js:3:1", "<anonymous shop.js>", "/app/shop.js"),
        ("JS:~ /a/node_modules/b/c.js:3:1", "<anonymous b/c.js>", "/a/node_modules/b/c.js"),
        ("Script:~ node:internal/url:1:1", "<module node:internal/url>", "node:internal/url"),
        ("RegExp:^a secret$", "<regexp>", ""),
        ("RegExp.> src: 'a+' flags: ''", "<regexp>", ""),
    ],
)
def test_a_javascript_function_has_no_tier_and_no_position(written, name, file):
    frame = v8(written)
    assert (frame.name, frame.kind, frame.file, frame.line) == (name, "javascript", file, 0)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("double com.shop.Cart.total(int, java.lang.String[])", "com.shop.Cart.total"),
        ("void Cart.<init>()", "Cart.<init>"),
        ("long Cart$$Lambda$14/0x0000000800c03000.apply(int)", "Cart$$Lambda.apply"),
        ("long Cart$$Lambda/0x00007f5c0c000a00.apply(int)", "Cart$$Lambda.apply"),
        ("long Cart.lambda$main$3(int)", "Cart.lambda$main"),
        ("void a.LambdaForm$MH/0x0000000800c01000.invoke(int)", "a.LambdaForm$MH.invoke"),
    ],
)
def test_a_java_method_has_no_signature_and_no_address(written, name):
    assert hotspot(written)[:2] == (name, "java")


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("int64 [Shop] Shop.Cart::Spin(int32)[OptimizedTier1OSR]", "Shop.Cart.Spin"),
        ("instance void [Shop] Shop.Cart+Line::.ctor()[QuickJitted]", "Shop.Cart.Line..ctor"),
        ("instance int64 [S] Cart+<>c::<Main>b__5_0(int32)[QuickJitted]", "Cart.Main.lambda"),
        ("int32 [S] Cart+<>c__DisplayClass3_0::<Tax>b__1()[QuickJitted]", "Cart.Tax.lambda"),
        ("instance void [S] Cart+<Pay>d__12::MoveNext()[QuickJitted]", "Cart.Pay"),
        ("instance void [S] Cart+<>c+<<Pay>b__0_0>d::MoveNext()[Optimized]", "Cart.Pay.lambda"),
        ("int32 [S] Cart::<Pay>g__Round|1_2(string)[QuickJitted]", "Cart.Pay.Round"),
        ("void [S] Program::<Main>$(string[])[QuickJitted]", "Program.<Main>$"),
        (
            "instance !0[] [Lib] A.Pool`1+Part[System.Char]::Rent(!0[])[Optimized]",
            "A.Pool.Part.Rent",
        ),
        (
            "H /* MT: 0x7f90a9 */ [Lib] dynamicClass::lambda_method7(H)",
            "dynamicClass.lambda_method",
        ),
    ],
)
def test_a_dotnet_method_has_no_tier_signature_or_serial_number(written, name):
    assert dotnet(written)[:2] == (name, "dotnet")


@pytest.mark.parametrize(
    ("dialect", "written", "name", "kind"),
    [
        (erlang, "$shop:price/0", "shop:price/0", "erlang"),
        (erlang, "$shop:price/0-CodeInfoPrologue", "shop:price/0", "erlang"),
        (erlang, "$global::garbage_collect", "global::garbage_collect", "jit"),
        (dotnet, "stub<628> Allocate<PRECODE_STUB>", "stub Allocate<PRECODE_STUB>", "jit"),
        (v8, "Builtin:ArrayMap", "Builtins_ArrayMap", "jit"),
        (hotspot, "StubRoutines (1)", "StubRoutines (1)", "jit"),
        (dotnet, "std::vector::at", "std::vector::at", "jit"),
    ],
)
def test_a_runtimes_own_code_is_of_no_language(dialect, written, name, kind):
    assert frame_for(written, [dialect]) == (
        name,
        FrameKind(kind),
        map_names.JIT_PATH,
        "",
        0,
        "",
        0,
        0,
    )


def test_any_text_gives_a_frame_with_a_name():
    pieces = [
        "JS:",
        "$",
        "::",
        "] ",
        "<",
        ">b__",
        ">d",
        "+<>c",
        "(",
        " ",
        ".",
        ":1",
        "MoveNext",
        "[",
    ]
    generator = random.Random(14)
    for _ in range(5000):
        written = "".join(generator.choices(pieces, k=generator.randint(1, 12)))
        for dialect in (v8, hotspot, dotnet, erlang):
            assert frame_for(written, [dialect]).name, written
