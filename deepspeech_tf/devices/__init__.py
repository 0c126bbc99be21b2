"""What the work runs on: the choice of device, its number format, and running out of its memory."""
