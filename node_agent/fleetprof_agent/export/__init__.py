"""Sends profiles to OTLP receivers and to Pyroscope. An agent with no destination loads none of it.

Destinations are set in the chart, never in a policy, so whoever writes a policy can't choose where
profiles go. Export is a sink: the writer hands it finished intervals, in which the samples that
their policy exports have the label `export` (pipeline/overlap.py says which those are).

    entry      exporter, settings, status
    encoding   series, encoding, otlp, pyroscope, wire
    sending    sender, backlog, health, failures, credentials, grpc_transport, http_transport
    resuming   cursor, cursors, stored, catch_up, and in a child process catch_up_job

Every interval is in the store before it is sent, and a cursor moves on after each answer. So a
destination gets each sample once, if it and the agent are back before the sample leaves the store.
A profile arrives twice only if its answer never came, or if the cursor could not be stored and the
agent restarted. It then has the same ID, labels and time.
"""
