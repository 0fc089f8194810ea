from concurrent.futures import Future

from fleetprof_agent.pipeline.writer import Quality


class InstantWriter:
    """Stands in for the writer's thread, whose queue a history can declare full."""

    has_room = takes_empty_pieces = True

    def __init__(self):
        self.pieces = []

    def submit(self, piece):
        self.pieces.append(piece)
        done = Future()
        done.set_result(Quality())
        return done
