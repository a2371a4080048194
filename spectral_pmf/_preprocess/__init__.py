"""The `Dataset`, and the estimates of its baseline, noise and detection."""
