"""The agents' streams: who is admitted, what they are sent, and what they may report."""
