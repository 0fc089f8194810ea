"""Python stacks of known shape, for every version from 3.9. Tests find lines by their comments."""

import asyncio
import hashlib
import itertools
import os
import sys
import threading
import time

ROUNDS = 40_000
SHALLOW, DEEP = 100, 700


def spin(rounds=ROUNDS):
    for _ in itertools.repeat(None, rounds):  # spin's loop
        pass  # spin's body


class Shop:
    def __init__(self):
        spin(ROUNDS // 50)  # __init__'s call

    def checkout(self):
        def price():
            spin()  # price's call

        price()  # checkout's call


def plain():
    for _ in range(50):
        shop = Shop()  # plain's construction
    shop.checkout()  # plain's call


def produce():
    for _ in range(4):
        yield spin(ROUNDS // 4)  # produce's call


def relay():
    yield from produce()  # relay's call


def generators():
    for _ in relay():  # generators's call
        pass


async def fetch():
    await asyncio.sleep(0)
    spin()  # fetch's call


async def handle():
    await fetch()  # handle's call


def coroutines():
    LOOP.run_until_complete(handle())


def key(_):
    spin(ROUNDS // 4)  # key's call
    return 0


def through_c():
    sorted(range(4), key=key)  # through_c's call


def descend(levels):
    return descend(levels - 1) if levels else spin()  # descend's call


def shallow():
    descend(SHALLOW)


def deep():
    descend(DEEP)


def bounce(levels):
    return next(map(bounce, [levels - 1])) if levels else spin()


def deep_through_c():
    bounce(300)


def compiled(name, file, line=1):
    scope = {"spin": spin}
    exec(compile("\n" * (line - 1) + f"def {name}(n): spin(n)", file, "exec"), scope)
    return scope.pop(name)


TEXTS = [
    compiled("café", "/srv/crème.py"),
    compiled("計算", "/srv/数据.py"),
    compiled("\U00020000", "/srv/\U0001f40d\udcff.py"),
    compiled("long_" * 100 + "name", "/deep" * 100 + "/end.py"),
]


def texts():
    for function in TEXTS:
        function(ROUNDS // 2)


# Each caller says which function it has just made, at an address that the last one has left.
CALLERS = [eval(compile("lambda f: f(ROUNDS // 4)", f"caller_{n}", "eval")) for n in range(7)]


def reuse():
    for number, caller in enumerate(CALLERS):
        caller(compiled(f"made_{number}", f"file_{number}", 1))


def hashing():
    data = bytes(1 << 20)
    while True:
        hashlib.sha256(data)  # hashing's call
        time.sleep(0.03)


def reading():
    with open("/dev/urandom", "rb", buffering=0) as source:
        while True:
            source.read(1 << 19)  # reading's call
            time.sleep(0.03)


def side_job():
    while True:
        spin()  # side_job's call
        time.sleep(0.02)


def shapes():
    for _ in range(40):
        threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
    for job in (hashing, reading, side_job):
        threading.Thread(target=job, daemon=True).start()
    jobs = (plain, generators, coroutines, through_c, shallow, deep, deep_through_c, texts, reuse)
    for job in itertools.cycle(jobs):
        job()  # shapes's call


def weights():
    """Twelve functions that spin themselves, each a little longer than the last."""
    source = "def weight_{0}():\n for _ in range({0} * 700 + 3000): pass"
    scope = {}
    for number in range(12):
        exec(source.format(number), scope)
    while True:
        for number in range(12):
            scope[f"weight_{number}"]()


def forever():
    while True:
        plain()


def worker():
    forever()


def forks():
    for _ in range(2):
        if not os.fork():
            worker()
    os.wait()


def until_told(*command):
    """Spins until the file exists, and then exits or becomes the command."""
    while not os.path.exists(command[0]):
        spin()
    if command[1:]:
        os.execv(command[1], command[1:])
    compiled("last_words", "last.py")(ROUNDS * 200)
    os._exit(0)


def subinterpreter():
    import _interpreters

    source = "def inside():\n while True: pass\ninside()"
    for _ in range(200):
        spin()
    _interpreters.exec(_interpreters.create(), source)


def damaged(how):
    """Corrupts what the profiler reads, in ways that a loop that never returns survives. 3.12."""
    import ctypes

    def word(address):
        return ctypes.c_uint64.from_address(address)

    def stuck():
        frame = word(id(sys._getframe(1)) + 24).value
        previous = word(frame + 8)
        if how == "cycle":
            previous.value = frame
        elif how == "unmapped":
            previous.value = 8
        elif how == "no-frame":
            previous.value = id(DECOY) + 32
        while True:
            pass

    if how == "lengths":
        code = stuck.__code__
        word(id(code.co_qualname) + 16).value = word(id(code.co_linetable) + 16).value = 2**62
    stuck()


def visited():
    """Threads that C starts, and that have a Python state only while they call back."""
    import ctypes
    import functools

    # Long, so that making and deleting the state is a small part even on a busy machine.
    callback = ctypes.CFUNCTYPE(None)(functools.partial(spin, 20 * ROUNDS))
    ctypes.CDLL(os.environ["VISITOR"]).visit_for_ever(callback)


DECOY = id(SHALLOW).to_bytes(8, "little") + bytes(200)
LOOP = asyncio.new_event_loop()
sys.setrecursionlimit(5000)
globals()[sys.argv[1]](*sys.argv[2:])  # the module's call
