"""From counted stacks to profiles: names them, labels them, and judges their quality."""
