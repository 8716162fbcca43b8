"""The `Classifier`, its stages and weights, and its compiled and graph-captured execution."""
