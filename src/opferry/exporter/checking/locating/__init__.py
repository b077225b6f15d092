"""Find the operator that is at fault once the outputs differ."""
