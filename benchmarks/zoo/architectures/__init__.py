"""Small models with random weights. A model stays in the list whether or not it exports."""
