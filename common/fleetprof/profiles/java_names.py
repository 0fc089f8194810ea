"""Gives a JVM's method the name that it has in every run.

Classes that are made at run time get addresses, counters or random tags in their names, and javac
numbers a class's lambdas, so that adding one renames those after it.
"""

import re

_IN_CLASS = re.compile(
    r"""
    [+/]0x[0-9a-f]+$                            # a hidden class's address
    | (?<=\$\$Lambda)[$/].*
    | (?<=LambdaForm\$)(?P<form>[A-Za-z]+)\d+$
    | (?<=^jdk/proxy)\d+ | (?<=/jdk/proxy)\d+ | (?<=\$Proxy)\d+
    | (?<=^jdk/MHProxy)\d+
    | (?<=Accessor)(?P<reflection>\d+)$
    | (?<=CGLIB)\$\$[0-9a-f]+(_\d+)? | (?<=ByGuice)\$\$[0-9a-f]+
    | (?<=\$ByteBuddy)\$\w+ | (?<=\$HibernateProxy)\$\w+ | (?<=\$MockitoMock)\$\w+
    """,
    re.VERBOSE,
)
_LAMBDA = re.compile(
    r"(lambda\$.*?)(\$[0-9a-f]{7,8})?\$\d+|(.*?\$lambda)[$-]\d+.*|(\$anonfun\$.*?)(\$\d+)+"
)


def method_name(class_name: str, name: str) -> str:
    """Takes a class as the JVM has it: `com/shop/Cart`."""
    is_reflection = "reflect/Generated" in class_name

    def kept(match: re.Match[str]) -> str:
        return match["form"] or (not is_reflection and match["reflection"]) or ""

    if lambda_ := _LAMBDA.fullmatch(name):  # Java's, Kotlin's or Scala's.
        name = lambda_[1] or lambda_[3] or lambda_[4]
    return f"{_IN_CLASS.sub(kept, class_name).replace('/', '.')}.{name}"
