"""Doppler PMF: line profiles whose velocity, width and optical depth vary smoothly over the sky."""
