"""Works in gevent's greenlets, which were started at different depths, until it is killed."""

import gevent


def serve():
    while True:
        sum(each * each for each in range(5000))
        gevent.sleep(0)


def start(depth):
    return next(map(start, [depth - 1])) if depth else gevent.spawn(serve)


gevent.joinall([start(depth) for depth in range(8)])
