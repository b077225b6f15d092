"""What every stage tells the reader: findings, advice, and the line that they concern."""
