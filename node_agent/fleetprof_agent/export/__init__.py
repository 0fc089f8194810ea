"""Sends stored profiles to OTLP receivers and to Pyroscope."""
