"""The short-lived policy of `fleetprof profile`: what it aims at, and its life."""
