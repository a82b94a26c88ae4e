"""Several named outcomes: objectives and constraints, each with a model of its own."""
