"""With ``native=True``: operators whose standard form is too long to be recognised afterwards."""
