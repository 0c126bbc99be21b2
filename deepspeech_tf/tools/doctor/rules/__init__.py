"""Probe results -> findings. Nothing here touches the machine."""
