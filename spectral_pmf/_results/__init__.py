"""The public result classes, the operations that derive new results, and the result file."""
