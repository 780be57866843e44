"""`monitor`: records of what a model was given and what it predicted."""
