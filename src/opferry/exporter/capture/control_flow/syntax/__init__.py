"""Turn a function's source into a function that calls the operators."""
