"""The detection of emission by matched filters, and its division into segments."""
