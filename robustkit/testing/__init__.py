"""Utilities for testing plugins and sources."""

from robustkit.hooks.sources import register_source
from robustkit.testing.conformance import assert_conforms, check_plugin
from robustkit.testing.fake_device import FAKE_DEVICE, FakeDeviceMode
from robustkit.testing.fixtures import create_phase, toy_images
from robustkit.testing.simulated_graphs import simulate_graphs

__all__ = [
    "FAKE_DEVICE",
    "FakeDeviceMode",
    "assert_conforms",
    "check_plugin",
    "create_phase",
    "register_source",
    "simulate_graphs",
    "toy_images",
]
