"""What the stages hand on: the program, its regions and what it assumes about sizes."""
