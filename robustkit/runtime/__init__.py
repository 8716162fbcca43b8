"""Errors, console output, atomic files, seeding, devices, ranks and consent to run user code."""
