"""The format in which an agent stores profiles: a sorted call tree, by column, under zstd.

pprof repeats every frame of every stack. Here a stack is a row that holds only what it does not
share with the row before, so its depth costs next to nothing.

In memory a stack's *path* is a string, root first, with a frame's number as each character. Python
then sorts, cuts and renumbers whole stacks in C. Frames and owners are numbered in sorted order, so
renumbering keeps rows sorted, and files are joined as streams, whatever their size.

sections.py has the framing, and what a column is. The sections, in order:

    index       JSON. `header` is as in header.py. `owners` has an interval, process, PID, place in
                `labels` and total for each. `tables` has a step, a count of rows and a count of
                sections for each. `timelines` has each interval's bytes of timestamps.
                `lateNames`, if there are any, has a list for each interval: a tag and an offset,
                and then a frame's name, kind, binary, build ID, offset and size
    functions   JSON: `names`, and `places`, each a kind, binary, build ID and file. `sizes` has one
                for each name, unless all are zero
    places      a column: each function's index in `places`
    frames      columns: function, offset and line. The first two are XOR the value before
    timestamps  as in timeline.py, in the order of the rows
    blocks      two sections each. Columns: frames shared with the row before, owner and count. Then
                each row's other frames, root first, as UTF-8 code points from 1, and a 0

The first table has every stack. A large merged file has a second, resampled and about a fiftieth as
long, which a query over a long span reads instead.

A reader may skip `lateNames` and `sizes`. It then has every sample, and some have a worse name.
"""

SUFFIX = ".stacks"
