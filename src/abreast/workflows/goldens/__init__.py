"""`abreast golden`, and what the pytest fixture shares with it."""
