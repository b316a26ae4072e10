"""Plan the phases in which a job learns from examples, or from its large model, before its rows run."""
