"""The level and correlation of the noise, estimated from the data or supplied by the user."""
